"""Jobs that opted in are ended, started again or finished, and nothing else is touched."""

import json
import subprocess
import sys
import textwrap

from tests.scenarios.rows.absence import QUICK, build_marian
from tests.support import jobs

STUBBORN = """
    import os, shutil, signal, subprocess, time

    def on_term(*_):
        shutil.copy(os.environ["STALLWATCH_SAVE"], "at_sigterm.json")

    signal.signal(signal.SIGTERM, on_term)
    subprocess.run("setsid sh -c 'trap : TERM; while :; do sleep 9; done' &", shell=True)
    while True:
        time.sleep(0.1)
"""
SLOW_WRITER = """
    import threading, time

    def upload():
        with open("model", "wb", buffering=0) as file:
            for _ in range(4):
                file.write(b"x")
                time.sleep(1.2)
        threading.Event().wait()

    threading.Thread(target=upload).start()
"""


def alone(folder, source, *options):
    (folder / "train.py").write_text(textwrap.dedent(source))
    return jobs.Job(folder, [sys.executable, "train.py"], (*QUICK, *options))


def assert_nothing_is_left(job):
    jobs.wait_for(lambda: not job.processes(), lambda: f"the end of {job.processes()}", 30)


def test_kill_saves_the_evidence_first_and_ends_only_the_job(tmp_path):
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as neighbour,
        alone(tmp_path, STUBBORN, "--on-stall", "kill", "--grace", "1") as job,
    ):
        assert job.finish() == 124, job.story()
        assert_nothing_is_left(job)
        assert neighbour.poll() is None
        (incident,) = json.loads((tmp_path / "at_sigterm.json").read_text())["incidents"]
        assert (incident["kind"], incident["severity"]) == ("blocked", "page")
        assert [page["kind"] for page in job.pages()] == ["blocked"]
        assert job.document()["job"]["state"] == "failed"


def test_restart_gets_marian_past_its_stall(tmp_path):
    options = (*QUICK, "--on-stall", "restart", "--progress", r"Up\. (\d+)")
    with jobs.Job(tmp_path, [build_marian(tmp_path), "script", "cat"], options) as job:
        assert job.finish() == 0, job.story()
        assert job.stdout.count("Up. 20 ") == 2
        summary, (incident,) = job.document()["job"], job.incidents()
        assert (summary["state"], summary["attempt"], summary["steps"]) == ("finished", 1, 20)
        assert (incident["kind"], incident["resolution"]) == ("blocked", "restarted")


def test_a_fault_of_code_that_comes_back_is_not_restarted_again(tmp_path):
    options = "--stall-after", "2", "--act-after", "2", "--on-stall", "restart"
    with jobs.start(tmp_path, "absent.py", args=("lock",), ranks=2, options=options) as job:
        assert job.finish() == 124, job.story()
        assert "the same fault of the code has come back (blocked at absent.py:" in job.stderr
        pages = [each for each in job.incidents() if each["severity"] == "page"]
        assert [(each["fault_in"], each["attempt"]) for each in pages] == [("code", 0), ("code", 1)]


def test_restarts_have_a_limit(tmp_path):
    options = ("--on-stall", "restart", "--max-restarts", "1")
    with jobs.start(tmp_path, "uneven.py", args=("barrier", "-1"), ranks=2, options=options) as job:
        assert job.finish() == 124, job.story()
        assert_nothing_is_left(job)
        assert "--max-restarts is used up" in job.stderr
        found = [(each["kind"], each["attempt"]) for each in job.incidents()]
        assert found == [("uneven_batches", 0), ("uneven_batches", 1)]


def test_finish_waits_for_the_last_write(tmp_path):
    with alone(tmp_path, SLOW_WRITER, "--on-exit-hang", "finish") as job:
        assert job.finish() == 0, job.story()
        assert (tmp_path / "model").read_bytes() == b"xxxx"
        assert job.document()["job"]["state"] == "finished"
        assert_nothing_is_left(job)


def test_finish_keeps_a_failure_under_a_launcher(tmp_path):
    options = (*QUICK, "--on-exit-hang", "finish")
    with jobs.start(
        tmp_path, "deepspeech.py", args=("native", "3"), ranks=2, options=options
    ) as job:
        assert job.finish() == 3, job.story()
        assert_nothing_is_left(job)


def test_a_finished_script_is_not_run_again(tmp_path):
    source = (
        "import threading; threading.Thread(target=threading.Event().wait).start(); print('ran')"
    )
    with alone(tmp_path, source, "--on-stall", "restart") as job:
        assert job.finish() == 124, job.story()
        assert job.stdout == "ran\n"
