"""Every launcher, with ``run`` before it and after it."""

import sys

import pytest

from tests.launchers.checks import RUN, UNEVEN, assert_blames_short_rank, open_mpi
from tests.support import jobs
from tests.support.server import free_port
from tests.support.tools import program, slow


def start(folder, name, position, script=UNEVEN, **variables):
    launch = open_mpi("-n", "2") if name == "openmpi" else jobs.launcher(name, 2)
    if name == "torch":
        launch.command.extend(["--no-python", sys.executable])
    *starter, python = launch.command
    words = [*RUN, "--", *starter] if position == "before" else [*starter, *RUN, "--"]
    variables |= {**launch.variables, "FRAMEWORK": name, "CULPRIT": 1}
    return jobs.Job(folder, [*words, python, *script], None, variables, cwd=jobs.JOBS)


@pytest.mark.parametrize(
    ("name", "position"),
    [
        pytest.param("openmpi", "before", marks=slow),
        ("openmpi", "after"),
        pytest.param("torch", "after", marks=slow),
        pytest.param("horovod-gloo", "after", marks=slow),
        pytest.param("horovod-gloo", "before", marks=slow),
        pytest.param("horovodrun", "before", marks=slow),
        pytest.param("horovodrun", "after", marks=slow),
    ],
)
def test_all_ranks_are_one_job(name, position, tmp_path):
    with start(tmp_path, name, position) as job:
        assert_blames_short_rank(job, 1, 2)
        assert len(job.processes_running("stallwatch_server.app.embedded")) == 1


def test_the_chatter_of_horovods_gloo_threads_is_no_work(tmp_path):
    options, variables = ("--stall-after", "3"), {"CULPRIT": 1}
    with jobs.start(tmp_path, "absent.py", "horovod-gloo", 2, ["lock"], options, variables) as job:
        page = job.page()
        assert (page["kind"], page["ranks"]) == ("blocked", [1]), job.story()


def test_two_jobs_on_one_node_never_mix(tmp_path):
    same = {"XDG_STATE_HOME": tmp_path / "state", "STALLWATCH_JOB": "train"}
    steady = ("healthy.py", "steady")
    with (
        start(tmp_path / "faulty", "mpi4py", "after", **same) as faulty,
        start(tmp_path / "healthy", "mpi4py", "after", steady, PAUSE=2, **same) as healthy,
    ):
        assert_blames_short_rank(faulty, 1, 2)
        assert healthy.finish() == 0
        summary = healthy.document()["job"]
        assert (summary["state"], summary["watched"]) == ("finished", 2)
        assert summary["id"] != faulty.events()[0]["job"]["id"]
        assert healthy.incidents() == healthy.events() == []


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=slow)])
def test_a_script_that_starts_its_own_ranks(method, tmp_path):
    with jobs.start(tmp_path, "spawning.py", "python", args=[method, free_port()]) as job:
        assert_blames_short_rank(job, 1, 2)


def test_torchrun_waits_for_a_node_that_never_comes(tmp_path):
    meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [program("torchrun"), *meeting, *UNEVEN]
    with jobs.Job(tmp_path, command, ("--stall-after", "2"), cwd=jobs.JOBS) as job:
        page = job.page()
    assert (page["kind"], page["ranks"]) == ("startup_stall", [])
    assert "waits for other nodes" in page["summary"]


@slow
def test_ranks_that_are_started_by_hand_in_any_order(tmp_path):
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "WORLD_SIZE": 2,
        "FRAMEWORK": "torch",
        "CULPRIT": 1,
        "XDG_STATE_HOME": tmp_path / "state",
    }

    def rank(number):
        variables = {**shared, "RANK": number}
        command = [sys.executable, *UNEVEN]
        return jobs.Job(tmp_path / str(number), command, (), variables, cwd=jobs.JOBS)

    with rank(1) as first:
        first.wait_for(first.document, "a report")
        with rank(0):
            assert_blames_short_rank(first, 1, 2)
