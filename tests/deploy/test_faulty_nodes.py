"""What becomes of a node whose GPU has failed, and of a job whose fault recurs, on a real SLURM."""

import json
import subprocess

import pytest

from tests.deploy.machines import USER
from tests.deploy.slurm import Cluster
from tests.gpu.hardware_check import latest_report
from tests.support import jobs
from tests.support.hardware import Gpus, nccl_program
from tests.support.tools import ROOT, STALLWATCH, wait_for

ON_ONE_NODE = ["--nodes=1", "--ntasks-per-node=2", "--open-mode=append"]


@pytest.fixture(scope="module")
def cluster():
    nccl_program()  # The nodes see only what is there when they start.
    with Cluster() as cluster:
        yield cluster


def failing_job(cluster, folder, fault, options=ON_ONE_NODE):
    """Its first try trains until the file ``fault`` appears, and its second is healthy."""
    gpus = Gpus(folder, count=2)
    subprocess.run(["chown", "-R", str(USER.pw_uid), folder], check=True)
    lines = f"""
        echo "on $SLURMD_NODENAME"
        if [ -z "$SLURM_RESTART_COUNT" ]; then export HOLD=1 FAULT={fault}; else export RING=2; fi
        exec stallwatch run --nccl-plugin on --stall-after 3 --on-stall requeue -- sh -c '
            {nccl_program()} 0 2 "$FAULT" &
            {nccl_program()} 1 2 "$FAULT" || {{ kill $!; exit 1; }}; wait'
    """
    variables = gpus.variables | {"STALLWATCH_RECORD": gpus.folder / "reports.jsonl"}
    return gpus, cluster.submit(lines, options=options, central=fault != "crashes", **variables)


def break_gpu(job, gpus):
    job.wait_for(lambda: "'index': 1" in str(latest_report(gpus)), "the GPU's figures")
    gpus.xid(1, 79)
    host = job.page()["incident"]["hosts"][0]
    (job.home / "fault").touch()
    return host


def drain(cluster, folder, host, gpus, *options):
    variables = {**cluster.variables, **gpus.variables, "SLURMD_NODENAME": host}
    variables |= {"STALLWATCH_SERVER": cluster.server.url, "STALLWATCH_TOKEN": cluster.server.token}
    command = [STALLWATCH, "drain", *options]
    return subprocess.check_output(
        command, env=jobs.job_environment(folder, **variables), text=True
    )


@pytest.mark.parametrize("fault", ["freezes", "crashes"])
def test_the_job_is_requeued_without_the_node(cluster, fault):
    gpus, submitted = failing_job(cluster, cluster.folder / fault, fault)
    with submitted as job:
        host = break_gpu(job, gpus)
        job.await_output("stallwatch: requeueing")
        job.skip_requeue_delay()
        assert job.field("ExcNodeList") == host
        assert f"requeueing job {job.number} without {host}" in job.output
        assert job.finish() == ("COMPLETED", 0), job.output
        assert job.field("NodeList") not in (host, "")


def test_a_node_that_the_job_cannot_do_without_stays_in(cluster):
    options = [*ON_ONE_NODE[1:], "--nodes=2"]
    gpus, submitted = failing_job(cluster, cluster.folder / "whole", "crashes", options)
    with submitted as job:
        break_gpu(job, gpus)
        job.skip_requeue_delay()
        assert "the partition has too few nodes" in job.output
        assert job.finish() == ("COMPLETED", 0), job.output


def test_a_fault_of_code_is_requeued_once(cluster):
    script = ROOT / "tests/deploy/jobs/train.py"
    run = "exec stallwatch run --stall-after 2 --act-after 2 --on-stall requeue --"
    line = f"{run} srun --mpi=pmi2 python {script} lock"
    with cluster.submit(line, options=["--open-mode=append"]) as job:
        job.await_output("stallwatch: requeueing")
        job.skip_requeue_delay()
        assert job.finish() == ("FAILED", 124), job.output
        assert job.field("Restarts") == "1"
        assert f"the same fault of the code has come back (blocked at {script}:" in job.output


def test_a_node_is_drained_only_for_what_the_operator_finds_on_it(cluster, tmp_path):
    gpus, submitted = failing_job(cluster, cluster.folder / "drained", "none")
    with submitted as job:
        host = break_gpu(job, gpus)
    other = ({"n1", "n2"} - {host}).pop()
    wait_for(cluster.is_idle, "the nodes to be free")
    assert "shows no sign of the gpu_fault" in drain(cluster, tmp_path, host, gpus)
    gpus.set(1, field_230_0=2)
    assert "No page has put a fault" in drain(cluster, tmp_path, "n3", gpus)
    assert "would be drained" in drain(cluster, tmp_path, host, gpus, "--dry-run")
    assert cluster.is_idle()
    cluster.command(
        "scontrol", "update", f"NodeName={other}", "State=DRAIN", "Reason=stallwatch: x"
    )
    try:
        assert "the limit of 1 node is reached" in drain(cluster, tmp_path, host, gpus)
        assert f"{host}: drained" in drain(cluster, tmp_path, host, gpus, "--limit", "2")
        assert "out of service already" in drain(cluster, tmp_path, host, gpus, "--limit", "3")
        state = cluster.command("sinfo", "-h", "-p", "plain", "-n", host, "-o", "%t %E")
        assert state.startswith("drain stallwatch: GPU 1 needs a reboot, says its driver; incident")
    finally:
        cluster.command("scontrol", "update", "NodeName=n1,n2", "State=RESUME", check=False)
    record = (tmp_path / "state/stallwatch/drains.jsonl").read_text().splitlines()
    outcomes = [json.loads(line)["outcome"].partition(",")[0] for line in record]
    assert outcomes == ["would be drained", "not drained", "drained"]
