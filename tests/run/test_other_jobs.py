"""Jobs that start other jobs, or meet at the same address on other hosts, stay apart."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.support import jobs
from tests.support.receivers import Inbox
from tests.support.tools import STALLWATCH, need_root

SECOND = """
import os, threading, time
print("second", os.environ["STALLWATCH_JOB"], flush=True)
while not os.path.exists("hang"):
    print("working", flush=True)
    time.sleep(0.1)
threading.Event().wait()
"""
FIRST = """
import os, subprocess, sys, time
from mpi4py import MPI

comm = MPI.COMM_WORLD
if comm.rank == 0:
    subprocess.Popen(sys.argv[1], shell=True, stdin=subprocess.DEVNULL, start_new_session=True)
while not comm.allreduce(os.path.exists("second.log") and os.path.getsize("second.log") > 40):
    time.sleep(0.1)
comm.Barrier() if comm.rank else comm.allreduce(1)
"""


@pytest.mark.parametrize("detach", ["exec {}", "({} &)", "(sh -c '{}; true' &)"])
def test_a_run_that_a_rank_starts_outlives_the_job_and_pages_for_itself(tmp_path, detach):
    (tmp_path / "first.py").write_text(FIRST)
    (tmp_path / "second.py").write_text(SECOND)
    with Inbox() as own:
        run = f"{STALLWATCH} run --job second --stall-after 3 --webhook {own.url}"
        second = detach.format(f"{run} -- {sys.executable} second.py > second.log 2>&1")
        options = ["--on-stall", "kill", "--grace", "1"]
        with jobs.start(
            tmp_path, tmp_path / "first.py", ranks=2, args=[second], options=options
        ) as job:
            assert job.finish() == 124, job.story()
            (tmp_path / "hang").touch()
            (page,) = own.await_count(1)
            assert (page["job"]["name"], page["incident"]["kind"]) == ("second", "blocked")
            assert [event["job"]["name"] for event in job.events()] == ["first"]
            assert job.document()["job"]["name"] == "first"
            assert job.processes_running("second.py"), "it did not ask to be ended"


def test_a_driver_that_waits_for_a_job_of_its_own_is_not_stalled(tmp_path):
    (tmp_path / "stage.py").write_text(
        "import stallwatch, time\nfor _ in range(80): time.sleep(0.1); stallwatch.step()"
    )
    stage = f"{STALLWATCH} run --job stage -- {sys.executable} stage.py > /dev/null 2>&1; true"
    options = ["--stall-after", "2", "--busy-after", "3"]
    with jobs.Job(tmp_path, ["sh", "-c", stage], options) as job:
        assert job.finish() == 0, job.story()
        assert not job.pages()
    assert len(list((tmp_path / "state/stallwatch/jobs").glob("stage-*.json"))) == 1


def test_a_run_in_the_foreground_joins_the_outer_job_and_says_what_it_ignores(tmp_path):
    inner = f"{STALLWATCH} run --stall-after 9 -- printenv STALLWATCH_JOB"
    with jobs.Job(tmp_path, ["sh", "-c", f"{inner}; setsid -w {inner}"], ["--job", "outer"]) as job:
        assert job.finish() == 0, job.story()
        assert job.stdout.split() == ["outer", "printenv"]
        assert job.stderr.count("--stall-after has no effect") == 1


def job_id(*prefix, **variables):
    script = textwrap.dedent("""
        import os
        from stallwatch._launch import shared_job_id
        print(shared_job_id(os.environ))
    """)
    variables = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": "29500", **variables}
    command = [*prefix, sys.executable, "-c", script]
    return subprocess.check_output(command, env={"PATH": os.environ["PATH"], **variables})


@pytest.mark.parametrize(
    ("variables", "is_one_job"),
    [
        ({"MASTER_ADDR": "localhost"}, False),
        ({"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_RUN_ID": "none"}, False),
        ({"MASTER_ADDR": "master", "LOCAL_WORLD_SIZE": "2"}, False),
        ({"MASTER_ADDR": "master", "LOCAL_WORLD_SIZE": "1"}, True),
    ],
)
def test_an_address_is_shared_only_if_it_leads_to_the_same_host(variables, is_one_job):
    need_root()
    here = job_id(**variables)
    assert job_id(**variables, RANK="1") == here
    assert (job_id("unshare", "--net", **variables) == here) == is_one_job
