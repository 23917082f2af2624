"""``--log-file``, and what a node says of itself, in a real job."""

import json
import os
import re

from stallwatch_agent.process import procfs
from tests.support import jobs
from tests.support.receivers import Inbox
from tests.support.tools import wait_for

LINE = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} [A-Z]+ (\w+)\[\d+\] (.*)")


def said_by(part, log):
    return "\n".join(text for who, text in LINE.findall(log.read_text()) if who == part)


def test_run_and_the_sidecar_log_how_they_end_a_deadlock(tmp_path):
    log = tmp_path / "log"
    relative = os.path.relpath(log, jobs.JOBS)
    options = ["--log-file", relative, "--on-stall", "kill", "--grace", "1"]
    variables = {"STALLWATCH_RECORD": tmp_path / "reports"}
    with jobs.start(
        tmp_path, "uneven.py", ranks=2, args=["barrier", "-1"], options=options, variables=variables
    ) as job:
        job.await_watching()
        (server,) = tmp_path.glob("state/stallwatch/jobs/*.server")
        tokens = [value for key, value in json.loads(server.read_text()).items() if "token" in key]
        assert job.finish() == 124, job.story()
        wait_for(lambda: not job.processes(), "all processes to end")
    decisions = {
        "run": ("started the command", "is deadlocked", "saving the evidence", "ended the stalled"),
        "sidecar": ("has reached", "mpi4py) running, silent", "order to kill is taken", "SIGTERM"),
        "server": ("is deadlocked",),
    }
    for part, expected in decisions.items():
        assert [text for text in expected if text not in said_by(part, log)] == [], log.read_text()
    assert said_by("sidecar", log).count("order to kill") == 1
    assert len(tokens) == 2
    assert not [secret for secret in (*tokens, job.inbox.url) if secret in log.read_text()]
    assert log.stat().st_mode & 0o777 == 0o600

    reports = [json.loads(line)[1] for line in (tmp_path / "reports").read_text().splitlines()]
    pressure = [report for report in reports if report.get("ledgers")][-1]["evidence"]["pressure"]
    if procfs.read("/proc/pressure/io"):
        assert [reading["name"] for reading in pressure["readings"]] == ["memory", "io"]
    else:
        assert pressure["unseen"].startswith("it is off")


def test_a_server_that_fails_is_logged_with_the_traceback_and_not_again(tmp_path):
    log = tmp_path / "log"
    with Inbox() as server:
        server.answer = lambda post: (500, {}, '{"detail": "oops"}')
        with jobs.Job(tmp_path, ["cat"], ["--server", server.url, "--log-file", log]) as job:
            job.wait_for(
                lambda: sum(b'"node"' in post.body for post in server.attempts) > 2, "reports"
            )
            job.process.stdin.close()
            assert job.finish() == 0, job.story()
    assert said_by("sidecar", log).count("a report was not delivered") == 1
    assert "answered 500: oops\nTraceback" in log.read_text()
    assert "Traceback" not in job.stderr


def test_a_log_that_cannot_be_written_does_not_stop_the_job(tmp_path):
    with jobs.Job(tmp_path, ["echo", "done"], ["--log-file", tmp_path / "no/log"]) as job:
        assert (job.finish(), job.stdout) == (0, "done\n")
        assert "so the job runs without a log" in job.stderr
        assert job.document()["job"]["state"] == "finished"
