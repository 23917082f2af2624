"""Retries, and receivers that are slow or refuse."""

import itertools
import threading
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from stallwatch_server.paging.receivers._http import parse_retry_after
from tests.support.receivers import Inbox
from tests.support.server import Server, command
from tests.support.simulation import SimulatedJob
from tests.support.tools import wait_for


def test_each_receiver_is_retried_in_its_own_way(tmp_path, inbox):
    release = threading.Event()
    with Inbox() as stuck, Inbox() as flaky, Inbox() as busy, Inbox() as gone, Inbox() as proxy:
        stuck.answer = lambda post: (release.wait(120), (200, {}, ""))[1]
        flaky.answer = lambda post: (500 if len(flaky.attempts) <= 3 else 200, {}, "")
        busy.answer = lambda post: (200 if busy.attempts[1:] else 429, {"Retry-After": 2}, "")
        gone.answer = lambda post: (410, {}, "")
        named = {"stuck": stuck, "flaky": flaky, "busy": busy, "gone": gone, "fine": inbox}
        config = "".join(
            f'[receivers.{name}]\ntype = "webhook"\nurl = "{one.url}"\n'
            for name, one in named.items()
        )
        job = SimulatedJob()
        with Server(tmp_path, config, HTTP_PROXY=proxy.url) as server, job.reporting(server):
            job.deadlock()
            inbox.await_event(job.id, "firing")
            assert not stuck.taken
            release.set()
            job.recover()
            for one in (stuck, flaky, busy):
                one.await_event(job.id, "resolved")
                assert one.events(job.id) == ["firing", "resolved"]
            wait_for(lambda: server.metric("deliveries_total", result="failed") == 2, "giving up")
            assert server.metric("deliveries_total", receiver="flaky", result="retried") == 3
            shown = command(tmp_path, "why", job.id, "--server", server.url).stdout

    assert "page not delivered: gone: it answered 410" in shown
    assert [post.json["event"] for post in gone.attempts] == ["firing", "resolved"]
    assert busy.attempts[1].at - busy.attempts[0].at >= 2
    gaps = [later.at - earlier.at for earlier, later in itertools.pairwise(flaky.attempts[:4])]
    assert all(gap >= least for gap, least in zip(gaps, (0.3, 0.7, 1.4), strict=True))
    assert len({post.headers["webhook-id"] for post in flaky.attempts[:4]}) == 1
    assert not proxy.attempts


def test_retry_after_is_seconds_or_a_date():
    soon = format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)
    assert parse_retry_after(soon) == pytest.approx(3600, abs=60)
    assert parse_retry_after(" 7") == 7
    assert [parse_retry_after(text) for text in ("", "-1", "nan", "soon")] == [None] * 4


def test_a_receiver_that_is_briefly_not_found_gets_its_page(tmp_path, inbox):
    inbox.answer = lambda post: (404, {}, "")
    job = SimulatedJob()
    with Server(tmp_path, f'webhook = "{inbox.url}"') as server, job.reporting(server):
        job.deadlock()
        wait_for(lambda: len(inbox.attempts) >= 2, "a second try")
        assert server.get("/healthz")["problems"] == ["a receiver is failing"]
        del inbox.answer
        inbox.await_event(job.id, "firing")
        wait_for(lambda: server.get("/healthz")["status"] == "ok", "its health to return")


def test_a_page_that_was_given_up_leaves_the_server_degraded(tmp_path, inbox):
    inbox.answer = lambda post: (410, {}, "")
    job = SimulatedJob()
    with Server(tmp_path, f'webhook = "{inbox.url}"') as server, job.reporting(server):
        job.deadlock()
        wait_for(lambda: server.metric("deliveries_total", result="failed"), "giving up")
        assert server.get("/healthz")["status"] == "degraded"
