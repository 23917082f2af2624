"""A job is not mistaken for one with its id that was killed here, and had no time to clear up."""

import contextlib

import psutil
import pytest

from tests.support import jobs

STEPS = """
import stallwatch, threading
for _ in range(5):
    stallwatch.step()
"""
HANGS = STEPS + "threading.Event().wait()"
WAITS_FOR_RANK_0 = """
import threading
from mpi4py import MPI
threading.Event().wait() if MPI.COMM_WORLD.rank == 0 else MPI.COMM_WORLD.barrier()
"""
OPTIONS = ("--stall-after", 3)


@pytest.fixture
def run_after_a_kill(tmp_path):
    same_id = {"STALLWATCH_JOB_ID": f"again-{psutil.Process().pid}"}

    @contextlib.contextmanager
    def run(killed_command, script):
        with jobs.Job(tmp_path / "killed", killed_command, OPTIONS, same_id) as killed:
            killed.page()
            processes = list(killed.processes())
            for end in (psutil.Process.suspend, psutil.Process.kill):
                for process in processes:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        end(process)
            with jobs.Job(tmp_path / "next", ["python", "-c", script], OPTIONS, same_id) as job:
                yield job

    return run


def test_the_next_job_pages_for_its_own_stall(run_after_a_kill):
    with run_after_a_kill(["python", "-c", "\n" + HANGS], HANGS) as job:
        assert job.page()["evidence"][0]["where"] == "<string>:5"


def test_the_next_job_takes_over_neither_ranks_nor_status(run_after_a_kill):
    killed = [*jobs.launcher("mpi4py", 2).command, "-c", WAITS_FOR_RANK_0]
    with run_after_a_kill(killed, STEPS) as job:
        assert job.finish() == 0, job.story()
        document = job.document()
        assert (document["job"]["state"], document["job"]["watched"]) == ("finished", 1)
        assert (document["incidents"], job.pages()) == ([], [])
