"""The main job from start to end, and what becomes of its incident."""

import re
import signal
import subprocess
import sys

import pytest

from tests.support import jobs
from tests.support.tools import BIN, ROOT, STALLWATCH, program, slow, wait_for


def test_horovod_with_a_short_shard(tmp_path):
    options = ["--on-stall", "kill"]
    with jobs.start(tmp_path, "horovod_main_job.py", "horovodrun", options=options) as job:
        page = job.page("uneven_batches")
        assert job.finish() == 124
    assert (page["ranks"], page["waiting"], page["certainty"]) == ([2], [0, 1, 3], "proven")
    assert "watching 4 of 4 ranks (horovod" in job.stderr
    assert re.search(
        r'rank 2 .* after 9 batches, waits in allreduce "avg_loss" +\S+:30', job.stderr
    )
    assert re.search(
        r'ranks 0-1,3 .* batch 10, wait in allreduce "\w+.\w+" \+3 +\S+:28', job.stderr
    )
    assert "hvd.join()" in page["advice"]


def test_an_incident_resolves_when_the_job_moves_again(tmp_path):
    variables, options = {"CULPRIT": 1}, ["--stall-after", "2"]
    with jobs.start(
        tmp_path, "failing.py", ranks=2, args=["SIGSTOP"], options=options, variables=variables
    ) as job:
        page = job.page("rank_stopped")
        for process in job.processes_running("failing.py"):
            process.send_signal(signal.SIGCONT)
        assert job.finish() == 0
    assert [event["event"] for event in job.events()] == ["firing", "resolved"]
    assert job.events()[1]["incident"]["id"] == page["id"]


def test_a_fault_that_ends_the_job_is_diagnosed_before_run_exits(tmp_path):
    command = [
        *jobs.launcher("mpi4py", 3).command,
        "-m",
        "mpi4py",
        jobs.JOBS / "failing.py",
        "raise",
    ]
    with jobs.Job(tmp_path, command, variables={"FRAMEWORK": "mpi4py", "CULPRIT": 2}) as job:
        assert job.finish() not in (0, 124)
    assert "Rank 2 raised ValueError" in job.stderr
    assert [(page["kind"], page["ranks"]) for page in job.pages()] == [("rank_failed", [2])]
    assert job.document()["job"]["state"] == "failed"


def demo(stallwatch, tmp_path):
    environment = jobs.job_environment(tmp_path, PYTHONPATH="")
    done = subprocess.run(
        [stallwatch, "demo"], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"rank 2 .* left the loop after 9 batches", done.stderr)


def test_demo(tmp_path):
    demo(STALLWATCH, tmp_path)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=slow)])
def test_an_installed_copy_works_outside_the_checkout(source, tmp_path):
    pip = [BIN / "pip", "--quiet"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        program("git")
        requirement = f"stallwatch @ git+file://{ROOT}"
    python = tmp_path / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", python.parents[1]], check=True)
    extra = f"{requirement}[demo]" if source == "wheel" else requirement.replace(" @", "[demo] @")
    install = ["install", "--no-compile", "--constraint", ROOT / "requirements.lock", extra]
    subprocess.run([*pip, "--python", python, *install], check=True)
    demo(python.parent / "stallwatch", tmp_path)


def test_two_jobs_of_one_name_get_ids_of_their_own(tmp_path):
    with jobs.Job(tmp_path / "a", ["true"]) as one, jobs.Job(tmp_path / "b", ["true"]) as other:
        assert (one.finish(), other.finish()) == (0, 0)
        wait_for(lambda: one.document() and other.document(), "both documents")
        assert one.document()["job"]["id"] != other.document()["job"]["id"]
