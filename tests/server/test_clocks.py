"""A real server whose clocks jump, and a node whose clock does."""

import base64
import contextlib
import http.client
import time
from datetime import timedelta
from types import SimpleNamespace

import msgspec
import pytest
import standardwebhooks

from stallwatch_server.config import clock
from stallwatch_server.jobs.state import JobState
from tests.support.server import ShiftableServer
from tests.support.simulation import SimulatedJob
from tests.support.tools import wait_for

DAY, YEAR = 86400, 365 * 86400
SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()


def check_signature(post):
    try:
        standardwebhooks.Webhook(SECRET).verify(post.body, post.headers)
    except standardwebhooks.WebhookVerificationError:
        return 401, {}, ""
    return 200, {}, ""


@pytest.mark.parametrize("jump", [YEAR, -YEAR])
def test_a_jump_of_the_wall_clock_makes_no_page_and_loses_nothing(tmp_path, inbox, jump):
    inbox.answer = check_signature
    healthy, past, silenced = SimulatedJob(), SimulatedJob(), SimulatedJob()
    config = f'webhook = "{inbox.url}"\nwebhook_secret = "{SECRET}"\nstall_after = 1\n'
    config += "linger = 0.1\nretention = 600"
    with ShiftableServer(tmp_path, config) as server, healthy.reporting(server):
        past.finish()
        past.send(server)
        wait_for(lambda: server.metric("jobs") == 1, "the finished job to leave memory")
        server.request("POST", "/api/v1/silences", json={"seconds": 100, "job": silenced.id})
        server.shift(jump)
        server.await_diagnoses()
        server.shift(jump + 200, 200)  # The silence is over, and retention is due.
        wait_for(lambda: "s behind" in server.log(), "the server to notice")
        with silenced.reporting(server):
            silenced.deadlock()
            page = inbox.await_event(silenced.id, "firing").json["incident"]
            assert not page["paged_at"].startswith(time.strftime("%Y")), "the clock has jumped"
            server.shift(200, 200)
            silenced.recover()
            incident = inbox.await_event(silenced.id, "resolved").json["incident"]
        assert incident["resolved_at"] >= incident["opened_at"]
        assert inbox.events(silenced.id) == ["firing", "resolved"]
        assert server.incidents(healthy.id) == []
        assert server.get(f"/api/v1/jobs/{past.id}")["job"]["state"] == "finished"


def test_a_server_that_was_frozen_for_days_carries_on(tmp_path, inbox):
    inbox.answer = lambda post: (503, {}, "")
    healthy, hung = SimulatedJob(), SimulatedJob()
    server = ShiftableServer(tmp_path, f'webhook = "{inbox.url}"\nstall_after = 1')
    with server, healthy.reporting(server), hung.reporting(server):
        hung.deadlock()
        wait_for(lambda: inbox.attempts, "the first attempt")
        server.freeze_for(2 * DAY)
        attempts = len(inbox.attempts)
        wait_for(lambda: len(inbox.attempts) > attempts, "an attempt after the freeze")
        del inbox.answer
        inbox.await_event(hung.id, "firing")
        server.await_diagnoses()
        assert inbox.events(hung.id) == ["firing"]
        assert [one["resolved_at"] for one in server.incidents(hung.id)] == [None]
        assert server.incidents(healthy.id) == []


def test_a_freeze_does_not_count_as_the_silence_of_a_connection(tmp_path):
    with ShiftableServer(tmp_path, "") as server:
        address = server.url.removeprefix("http://")
        with contextlib.closing(http.client.HTTPConnection(address, timeout=120)) as connection:
            connection.request("GET", "/healthz")
            connection.getresponse().read()
            server.freeze_for(DAY)
            connection.request("GET", "/healthz")
            assert connection.getresponse().status == 200


def test_retention_believes_a_jump_that_lasts(monkeypatch):
    shown = {"wall": 0.0, "monotonic": 0.0}
    fake = SimpleNamespace(time=lambda: shown["wall"], monotonic=lambda: shown["monotonic"])
    monkeypatch.setattr(clock, "time", fake)
    cautious = clock.RetentionClock()
    shown.update(wall=YEAR + 600, monotonic=600)
    assert clock.utc_now() - cautious.now() == timedelta(seconds=YEAR)
    shown.update(wall=YEAR + 2 * DAY, monotonic=2 * DAY)
    assert cautious.now() == clock.utc_now()


def test_a_sidecar_that_starts_after_its_clock_was_set_back_is_heard():
    job = SimulatedJob(hosts=["only"])
    state = JobState(job.id, job.info)
    assert state.apply(msgspec.structs.replace(job.reports()[0], sidecar=9), now=0)
    assert not state.apply(job.reports()[0], now=1), "it may be a late report of an earlier one"
    assert state.apply(job.reports()[0], now=10)
    assert state.apply(job.reports()[0], now=11)
