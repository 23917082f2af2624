"""What release 0.1.0 stored opens whole.

It wrote the files in ``release/`` while it watched two real jobs that hung. One was cancelled. The
other began while the server was away, was acknowledged, and has a page that a receiver refused.
"""

import contextlib
import json
import sqlite3
import time
from pathlib import Path

import pytest

from tests.support.receivers import Inbox
from tests.support.server import ShiftableServer, command
from tests.support.simulation import SimulatedJob
from tests.support.tools import wait_for

RELEASE = Path(__file__).with_name("release")
ALICE, BOB = "alice-token-0123456789", "bob-token-0123456789"
PROVISIONAL = "swp.LYja9EtvxObZXiU0rTBhhhxn3FYi9qzSASJ-ZGfdUtM~535a81581e58b3dcec0867efb705e3b3"
"""The report token that the second job's ``run`` made up."""


def as_far_as(stored, shown):
    """``shown``, without the fields that have been added since ``stored`` was written."""
    if isinstance(stored, dict) and isinstance(shown, dict):
        return {key: as_far_as(stored[key], shown[key]) for key in stored if key in shown}
    if isinstance(stored, list) and isinstance(shown, list) and len(stored) == len(shown):
        return list(map(as_far_as, stored, shown))
    return shown


def assert_whole(stored, shown):
    assert as_far_as(stored, shown) == stored


@pytest.fixture
def tables(tmp_path):
    (tmp_path / "data").mkdir()
    with contextlib.closing(sqlite3.connect(tmp_path / "data/stallwatch.db")) as database:
        database.executescript((RELEASE / "database.sql").read_text())
        database.row_factory = sqlite3.Row
        names = ("jobs", "incidents", "outbox", "silences")
        return {name: database.execute(f"SELECT * FROM {name}").fetchall() for name in names}


def test_a_database_of_the_release(tmp_path, tables, inbox):
    inbox.answer = lambda post: (503, {}, "")
    with Inbox() as chat:
        config = f"""
            tokens = [{{user = "alice", token = "{ALICE}"}}, {{user = "bob", token = "{BOB}"}}]
            receivers.chat = {{type = "webhook", url = "{chat.url}"}}
            receivers.duty = {{type = "webhook", url = "{inbox.url}"}}
        """
        server = ShiftableServer(tmp_path, config)
        server.token = ALICE
        server.shift(max(job["updated_us"] for job in tables["jobs"]) / 1e6 + 60 - time.time())
        with server:
            assert [job["id"] for job in server.get("/api/v1/jobs")["jobs"]] == [
                "hung",
                "cancelled",
            ]
            assert server.get("/api/v1/jobs", BOB)["jobs"] == []
            for job, row in zip(tables["jobs"], tables["incidents"], strict=True):
                summary, incident = json.loads(job["summary"]), json.loads(row["body"])["incident"]
                if job["active"]:
                    summary["state"] = "unknown"  # Until it reports again.
                stored = json.loads(job["document"] or "{}") | {"job": summary}
                shown = server.get(f"/api/v1/jobs/{job['id']}")
                for each in (incident, *shown["incidents"]):
                    each["deliveries"].sort(key=str)
                assert_whole(stored | {"incidents": [incident]}, shown)
                assert [each["id"] for each in server.incidents(job["id"])] == [incident["id"]]
            silences = [json.loads(row["body"]) for row in tables["silences"]]
            assert_whole(silences, server.get("/api/v1/silences")["silences"])
            [host] = server.get("/api/v1/nodes")["nodes"]
            assert (host["host"], host["kinds"]) == ("node-1", {"uneven_batches": 2})

            del inbox.answer
            [pending] = [json.loads(row["body"]) for row in tables["outbox"]]
            page = inbox.await_event("hung", "firing")
            assert page.headers["webhook-id"] == pending["id"]
            assert_whole({key: pending[key] for key in ("event", "job", "incident")}, page.json)

            job = SimulatedJob(["node-1"], per_host=4, job_id="hung")
            job.finish()
            assert job.send(server, PROVISIONAL).status_code == 200
            for receiver in (chat, inbox):
                assert receiver.await_event("hung", "resolved").json["incident"]["acknowledged_at"]
            wait_for(lambda: not server.metric("outbox_messages"), "the outbox to empty")
    assert [post.json["event"] for post in chat.taken] == ["resolved"], "it had been paged already"
    assert inbox.events("hung") == ["firing", "resolved"]


def test_a_saved_document_of_the_release(tmp_path):
    path = RELEASE / "saved.json"
    stored = json.loads(path.read_text())
    assert all(stored[part] for part in ("incidents", "ranks", "stacks", "histories"))
    assert_whole(stored, json.loads(command(tmp_path, "why", "--from", path, "--json").stdout))
    shown = " ".join(command(tmp_path, "why", "--from", path).stdout.split())
    [incident] = stored["incidents"]
    evidence = [line[key] for line in incident["evidence"] for key in ("what", "where")]
    for text in ("hung is deadlocked", incident["summary"], incident["advice"], *evidence):
        assert text in shown
