"""The templates and the prolog, on a real SLURM."""

import os
import re

import pytest

from tests.deploy.machines import USER
from tests.deploy.slurm import BatchJob, Cluster
from tests.support.tools import BIN, ROOT, tool_environment, wait_for

TRAIN = ROOT / "tests/deploy/jobs/train.py"
COVERED = ["--partition=covered"]


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        yield cluster


def assert_blames_last_rank(job, rank=3):
    page = job.page()
    incident = page["incident"]
    assert (incident["kind"], incident["certainty"]) == ("uneven_batches", "proven"), job.output
    assert (incident["ranks"], incident["hosts"]) == ([rank], ["n2"])
    assert (page["job"]["user"], page["job"]["watched"]) == (USER.pw_name, rank + 1)
    return page


def assert_leaves_nothing(cluster):
    wait_for(lambda: not cluster.leftovers(), cluster.leftovers, timeout=30)


def test_srun_template_pages_through_its_embedded_server(cluster):
    with cluster.submit("srun.sbatch", TRAIN, "uneven") as job:
        assert assert_blames_last_rank(job)["job"]["name"] == "train"
        job.await_output("watching 4 of 4 ranks (mpi4py) at http://n1:")
    assert_leaves_nothing(cluster)


@pytest.mark.parametrize("central", [False, True], ids=["embedded", "central"])
def test_run_after_srun_makes_one_job_of_all_tasks(cluster, central):
    line = f"srun --mpi=pmi2 stallwatch run --on-stall kill -- python {TRAIN} uneven"
    with cluster.submit(line, central=central) as job:
        assert assert_blames_last_rank(job)["job"]["id"] == f"slurm-{job.number}.0"
        assert job.finish() == ("FAILED", 124), job.output
        assert job.output.count("stallwatch: watching") == 1
    assert_leaves_nothing(cluster)


def test_torchrun_template(cluster):
    variables = {"FRAMEWORK": "torch", "RANKS_PER_NODE": 1}
    with cluster.submit("torchrun.sbatch", TRAIN, "uneven", central=True, **variables) as job:
        assert_blames_last_rank(job, rank=1)


def test_horovodrun_template(cluster):
    path = f"{tool_environment('horovod-mpi')}/bin:{BIN}:{os.environ['PATH']}"
    variables = {"FRAMEWORK": "horovod", "PATH": path, "HYDRA_IFACE": "lo"}
    options = ["--ntasks-per-node=1"]
    with cluster.submit("horovodrun.sbatch", TRAIN, "uneven", options=options, **variables) as job:
        assert_blames_last_rank(job, rank=1)


def test_a_stalled_job_is_requeued_and_then_finishes(cluster):
    arguments = "srun.sbatch", TRAIN, "first_try_only"
    with cluster.submit(*arguments, central=True, STALLWATCH_ON_STALL="requeue") as job:
        assert_blames_last_rank(job)
        job.skip_requeue_delay()
        assert job.finish() == ("COMPLETED", 0), job.output
        assert job.field("Restarts") == "1"
        (document,) = job.documents()
        assert (document["job"]["attempt"], document["job"]["state"]) == (1, "finished")
        wait_for(lambda: len(job.events()) > 1, "the resolution")
        assert [body["event"] for body in job.events()] == ["firing", "resolved"]


def test_a_preemption_does_not_use_up_the_restarts(cluster):
    lines = f"""
        [ -n "$SLURM_RESTART_COUNT" ] || FAULT=none
        exec stallwatch run --on-stall requeue --max-restarts 1 -- \\
            srun --mpi=pmi2 python {TRAIN} ${{FAULT:-uneven}}
    """
    with cluster.submit(lines, options=["--open-mode=append"]) as job:
        job.await_output("step 20\n")
        cluster.command("scontrol", "requeue", job.number)
        job.skip_requeue_delay()
        job.await_output("stallwatch: requeueing")
        job.skip_requeue_delay()
        assert job.finish() == ("FAILED", 124), job.output
        assert job.field("Restarts") == "2"


def test_only_the_stalled_task_of_an_array_is_requeued(cluster):
    """The last task has the id of the whole array."""
    lines = f"""
        [ "$SLURM_JOB_ID" = "$SLURM_ARRAY_JOB_ID" ] || {{ echo waits; exec sleep 600; }}
        exec stallwatch run --on-stall requeue -- srun --mpi=pmi2 python {TRAIN} uneven
    """
    with cluster.submit(lines, options=["--array=0-1", "--open-mode=append"]) as job:

        def states():
            return cluster.command("squeue", "-hr", "-j", job.number, "-o", "%K %T").splitlines()

        wait_for(lambda: "requeueing" in job.output and "1 PENDING" in states(), job.story)
        assert "0 RUNNING" in states()


def test_a_job_that_a_watched_job_submits_is_its_own(cluster):
    inner = (
        f"sbatch -p covered -N2 -n4 -o $OUT/inner --wrap 'srun --mpi=pmi2 python {TRAIN} uneven'"
    )
    with cluster.submit(f'exec stallwatch run --job outer -- sh -c "{inner}"') as job:
        assert job.finish() == ("COMPLETED", 0), job.output
        submitted = BatchJob(cluster, re.search(r"batch job (\d+)", job.output)[1], job.home)
        try:
            assert assert_blames_last_rank(submitted)["job"]["name"] != "outer"
        finally:
            cluster.command("scancel", submitted.number)


def test_an_exit_hang_frees_the_allocation(cluster):
    variables = {"STALLWATCH_ON_EXIT_HANG": "finish", "STALLWATCH_STALL_AFTER": 2}
    with cluster.submit("srun.sbatch", TRAIN, "exit_hang", **variables) as job:
        assert job.finish() == ("COMPLETED", 0), job.output
        incident = job.page()["incident"]
        assert (incident["kind"], incident["ranks"]) == ("exit_hang", [3])
    wait_for(cluster.is_idle, "the nodes to be free")
    assert_leaves_nothing(cluster)


WAYS = {
    "before": (f"exec stallwatch run -- srun --mpi=pmi2 python {TRAIN} none", []),
    "after": (f"srun --mpi=pmi2 stallwatch run -- python {TRAIN} none", []),
    "prolog": (f"srun --mpi=pmi2 python {TRAIN} none", COVERED),
}


@pytest.mark.parametrize("way", WAYS)
def test_suspending_requeueing_and_cancelling_page_nobody(cluster, way):
    line, options = WAYS[way]
    options = [*options, "--open-mode=append"]
    with cluster.submit(line, options=options, central=True, STALLWATCH_STALL_AFTER=3) as job:

        def states():
            return [document["job"]["state"] for document in job.documents()]

        job.await_output("step 20\n")
        cluster.command("scontrol", "suspend", job.number)
        job.wait_for(lambda: states() in (["paused"], ["unknown"]), "the pause")
        cluster.command("scontrol", "resume", job.number)
        job.wait_for(lambda: states() == ["running"], "the resumption")
        cluster.command("scontrol", "requeue", job.number)
        job.skip_requeue_delay()
        job.await_output("step 20\n", times=2)
        cluster.command("scancel", job.number)
        assert job.finish()[0] == "CANCELLED"
        assert_leaves_nothing(cluster)
        wait_for(lambda: "running" not in states(), "the server to see the end")
        cluster.server.await_storage()
        assert job.events() == [], job.output
        assert [document["job"]["attempt"] for document in job.documents()] == [1]


def test_the_prolog_watches_a_job_that_knows_nothing_of_it(cluster):
    lines = f"""
        python -c 'import sys; assert "stallwatch" in sys.modules'
        srun python -c 'import os; assert "stallwatch" not in str(os.listdir("/dev/shm"))'
        srun --mpi=pmi2 python {TRAIN} uneven
    """
    with cluster.submit(f"set -e{lines}", options=COVERED) as job:
        assert_blames_last_rank(job)
        assert [document["job"]["id"] for document in job.documents()] == [f"slurm-{job.number}.1"]
    assert_leaves_nothing(cluster)


def test_a_killed_rank_is_not_taken_for_a_cancellation(cluster):
    line = f"srun --mpi=pmi2 --kill-on-bad-exit python {TRAIN} killed"
    with cluster.submit(line, options=COVERED) as job:
        assert job.finish()[0] == "FAILED"
        incident = wait_for(job.events, job.story)[0]["incident"]
        assert incident["kind"] == "rank_failed"
        assert 3 in incident["ranks"]


def test_the_prolog_watches_a_script_that_spawns_its_own_ranks(cluster):
    with cluster.submit(f"python {TRAIN.with_name('spawner.py')}", options=COVERED) as job:
        page = job.page()
        assert (page["incident"]["kind"], page["job"]["watched"]) == ("collective_mismatch", 2)


def test_sidecars_in_an_overlapping_step(cluster):
    with cluster.submit("sidecar-step.sbatch", TRAIN, "uneven", central=True) as job:
        assert_blames_last_rank(job)
        steps = cluster.command("squeue", "-hs", "-j", job.number, "-o", "%j").split()
        assert {"stallwatch", "python"} <= set(steps)
    assert_leaves_nothing(cluster)
