"""Evidence and pages outlive the job, ``run``, and a receiver's outage."""

import itertools
import os
import signal
import sys

from tests.support import jobs
from tests.support.receivers import Inbox
from tests.support.server import command
from tests.support.tools import wait_for

KILL = ["--on-stall", "kill", "--grace", "1"]


def deadlocked(tmp_path, options=(), **variables):
    arguments = {"args": ["barrier", "-1"], "options": options, "variables": variables}
    return jobs.start(tmp_path, "uneven.py", ranks=2, **arguments)


def lines_in_stacks(job):
    stacks = job.document()["stacks"]
    return {
        (tuple(each["ranks"]), each["frames"][-1]["where"]) for each in stacks if each["frames"]
    }


def test_stacks_are_taken_before_a_deadlock_is_ended(tmp_path):
    with deadlocked(tmp_path, KILL) as job:
        assert job.finish() == 124, job.story()
        assert lines_in_stacks(job) == {((0,), "uneven.py:26"), ((1,), "uneven.py:25")}


def test_a_stalled_job_that_is_killed_with_its_run_has_failed(tmp_path):
    with deadlocked(tmp_path) as job:
        job.page()
        job.wait_for(lambda: job.document()["stacks"], "stacks")
        job.signal_group(signal.SIGKILL)
        wait_for(lambda: not job.processes(), lambda: f"the end of {job.processes()}")
        document = job.document()
        assert (document["job"]["state"], bool(document["stacks"])) == ("failed", True)
        assert [event["event"] for event in job.events()] == ["firing"]
        assert "has failed: uneven batch counts" in command(tmp_path, "why").stdout


def test_a_job_whose_run_was_killed_still_pages(tmp_path):
    script = "import os, time\nwhile not os.path.exists('hang'): print(flush=True); time.sleep(.1)"
    with jobs.Job(
        tmp_path, [sys.executable, "-c", f"{script}\ninput()"], ["--stall-after", 3]
    ) as job:
        job.wait_for(job.document, "a document")
        os.kill(job.process.pid, signal.SIGKILL)
        (tmp_path / "hang").touch()
        assert wait_for(job.pages, "a page")[0]["kind"] == "blocked"
        wait_for(job.incidents, "the saved incident")


def test_a_page_is_delivered_after_run_has_left(tmp_path):
    with deadlocked(tmp_path, KILL) as job:
        job.inbox.answer = lambda post: (503, {}, "")
        assert job.finish() == 124, job.story()
        assert "tried again for 10 min, in the background" in job.stderr
        del job.inbox.answer
        assert wait_for(job.pages, "the page")[0]["kind"] == "uneven_batches"
        wait_for(lambda: not job.processes(), "the server to leave")
        assert job.document()["undelivered"] == []


def test_under_a_scheduler_run_waits_for_its_page(tmp_path):
    with deadlocked(tmp_path, KILL, PBS_JOBID=7) as job:
        job.inbox.answer = lambda post: (503, {}, "")
        job.await_output("waiting up to 2 min")
        del job.inbox.answer
        assert job.finish() == 124, job.story()
        assert len(job.pages()) == 1


def test_a_pause_that_pages_is_not_ended_before_act_after(tmp_path):
    script = "import stallwatch, sys\nfor _ in range(5): stallwatch.step()\nsys.stdin.readline()"
    options = ["--stall-after", "2", "--act-after", "never", *KILL]
    with jobs.Job(tmp_path, [sys.executable, "-c", script], options) as job:
        job.wait_for(
            lambda: any(i["stalled_seconds"] > 11 for i in job.incidents()), "a long stall"
        )
        job.process.stdin.close()
        assert job.finish() == 0, job.story()


def test_by_default_a_likely_stall_is_ended_after_five_times_stall_after(tmp_path):
    with jobs.Job(
        tmp_path, [sys.executable, "-c", "input()"], ["--stall-after", "2", *KILL]
    ) as job:
        assert job.finish() == 124, job.story()
        assert job.incidents()[0]["stalled_seconds"] >= 10


def test_a_sidecar_backs_off_and_heeds_retry_after(tmp_path):
    def reports():
        return [post for post in server.attempts if b'"ranks"' in post.body]

    with Inbox() as server:
        server.answer = lambda post: (429, {"Retry-After": 3} if len(reports()) == 1 else {}, "")
        with jobs.Job(tmp_path, ["cat"], ["--server", server.url]) as job:
            job.wait_for(lambda: len(reports()) >= 4, "four reports")
    gaps = [later.at - earlier.at for earlier, later in itertools.pairwise(reports()[:4])]
    assert all(gap >= least for gap, least in zip(gaps, (3, 1, 2), strict=True)), gaps
