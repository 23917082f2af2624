"""Jobs that are started through a real sshd, on nodes that share nothing but their files."""

import json
import re
import time

import pytest

from tests.launchers.checks import RUN, UNEVEN, assert_blames_short_rank, open_mpi
from tests.launchers.cluster import ADDRESSES, NODES, Cluster, torchrun
from tests.support.server import Server
from tests.support.tools import STALLWATCH, program, slow, wait_for

SITE_TOKEN, ADMIN_TOKEN = "site-" + "s" * 24, "admin-" + "a" * 24
SLOW_START_S = 4
# Of two ranks that are both killed outside an operation, nothing tells which was first.
DIES_WHILE_AWAITED = """
import os, signal
from mpi4py import MPI

comm = MPI.COMM_WORLD
for _ in range(5):
    comm.allreduce(1)
if comm.rank == 0:
    comm.sendrecv("waiting", dest=1, source=1)
else:
    comm.recv(source=0)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture
def server(cluster, tmp_path):
    config = f'report_token = "{SITE_TOKEN}"\nadmin_token = "{ADMIN_TOKEN}"\n'
    with Server(tmp_path / "server", config, token=ADMIN_TOKEN, host=ADDRESSES["head"]) as server:
        yield server


def start(cluster, framework, *options, script=UNEVEN, ranks=2, **variables):
    launch = cluster.launcher(framework, ranks, script)
    variables |= {**launch.variables, "FRAMEWORK": framework, "CULPRIT": ranks - 1}
    return cluster.start(cluster.folder / "job", [*RUN, *options, "--", *launch.command], variables)


def assert_nothing_is_left(cluster, script):
    for name in NODES:
        assert not cluster.processes(name, script)
        wait_for(lambda name=name: not cluster.shared_folders(name), f"{name} to be cleared up")


@pytest.mark.parametrize(
    "framework",
    [
        "mpi4py",
        pytest.param("horovodrun", marks=slow),
        pytest.param("horovod-gloo", marks=slow),
    ],
)
def test_a_central_server_and_no_secret_on_a_command_line(framework, cluster, server):
    secrets = {"STALLWATCH_TOKEN": SITE_TOKEN, "STALLWATCH_ADMIN_TOKEN": ADMIN_TOKEN}
    log = cluster.folder / "log"
    with start(cluster, framework, "--server", server.url, "--log-file", log, **secrets) as job:
        page = assert_blames_short_rank(job, 1, 2)
        assert re.search(r"sidecar\[\d+\] reporting rank 1 ", log.read_text())
        assert page["hosts"] == ["node-b"]
        assert page["id"] in [each["id"] for each in server.incidents(page["job_id"])]
        (rank,) = [each for each in cluster.processes("node-b", UNEVEN[0]) if not each.children()]
        exposed = cluster.ssh_command_lines() + str(rank.environ())
        assert "STALLWATCH_JOB_ID" in exposed
        for secret in (SITE_TOKEN, ADMIN_TOKEN, job.inbox.url):
            assert secret not in exposed + log.read_text()


@pytest.mark.parametrize(
    "framework",
    [
        "mpi4py",
        pytest.param("horovodrun", marks=slow),
        pytest.param("horovod-gloo", marks=slow),
        pytest.param("torch", marks=slow),
    ],
)
def test_on_stall_kill_ends_the_ranks_on_every_node(framework, cluster):
    options = "--on-stall", "kill", "--grace", "1"
    script = ("deaf.py", *UNEVEN)
    with start(cluster, framework, *options, script=script, ranks=4) as job:
        assert assert_blames_short_rank(job, 3, 4)["hosts"] == ["node-b"]
        assert job.finish() == 124
        assert_nothing_is_left(cluster, script[0])
        assert job.document()["job"]["hosts"] == list(NODES)


@slow
def test_on_stall_restart_starts_afresh_on_every_node(cluster):
    options = "--on-stall", "restart", "--max-restarts", "1", "--grace", "1"
    with start(cluster, "mpi4py", *options, script=("deaf.py", *UNEVEN)) as job:
        assert job.finish() == 124
        found = [(each["attempt"], each["kind"], each["ranks"]) for each in job.incidents()]
        assert sorted(found) == [(0, "uneven_batches", [1]), (1, "uneven_batches", [1])]
        assert_nothing_is_left(cluster, "deaf.py")


def assert_blames_the_killed_rank(job):
    pages = [(page["kind"], page["hosts"]) for page in job.pages()]
    assert pages == [("rank_failed", ["node-b"])], job.story()
    assert job.document()["job"]["watched"] == 2


def test_a_rank_that_is_killed_is_not_taken_for_a_lost_node(cluster):
    with start(cluster, "mpi4py", script=("-c", DIES_WHILE_AWAITED)) as job:
        job.finish()
        assert_blames_the_killed_rank(job)


def test_a_job_that_dies_before_its_server_answers_still_pages(cluster):
    with start(cluster, "mpi4py", script=("-c", DIES_WHILE_AWAITED)) as job:
        (server,) = job.wait_for(lambda: job.processes_running("app.embedded"), "the server")
        server.suspend()
        try:
            job.await_output("BAD TERMINATION")
            time.sleep(SLOW_START_S)
        finally:
            server.resume()
        job.finish()
        assert_blames_the_killed_rank(job)


def test_open_mpi_passes_the_probe_on_and_the_address_can_be_chosen(cluster):
    launch = open_mpi("-H", "head,node-b", "-x", "PYTHONUNBUFFERED", "-x", "FRAMEWORK")
    options = "--listen", "8700", "--advertise", "head"
    command = [*RUN, *options, "--", *launch.command, "healthy.py", "steady"]
    variables = {"FRAMEWORK": "mpi4py", "OMPI_MCA_pml": "ob1", "PAUSE": 1}
    with cluster.start(cluster.folder / "job", command, variables) as job:
        assert job.finish() == 0, job.story()
        assert "watching 2 of 2 ranks (mpi4py) at http://head:8700" in job.stderr
        assert job.document()["job"]["state"] == "finished"
        assert job.events() == []
        assert_nothing_is_left(cluster, "healthy.py")


def test_run_after_the_launcher_shares_one_server_between_nodes(cluster):
    command = [program("mpiexec"), "-hosts", ",".join(NODES), *RUN, "--", "python", *UNEVEN]
    variables = {"FRAMEWORK": "mpi4py", "CULPRIT": 1, "STALLWATCH_WEBHOOK": ""}
    with cluster.start(cluster.folder / "job", command, variables) as job:
        incident = job.incident("uneven_batches")
        assert (incident["certainty"], incident["hosts"]) == ("proven", ["node-b"])


@slow
def test_each_nodes_torchrun_arrives_at_one_job(cluster):
    variables = {"FRAMEWORK": "torch", "CULPRIT": 1, "STALLWATCH_WEBHOOK": ""}

    def agent(name):
        command = [*RUN, "--", *torchrun(name, 2), *UNEVEN]
        return cluster.start(cluster.folder / name, command, variables, name)

    with agent("node-b") as first:
        first.wait_for(first.document, "a report")
        with agent("node-a"):
            incident = first.incident("uneven_batches")
            assert (incident["certainty"], incident["hosts"]) == ("proven", ["node-b"])


@slow
def test_two_jobs_that_each_meet_at_localhost_stay_apart(cluster, server):
    """Each host has a job of two ranks, with ``run`` after the launcher. One of them deadlocks."""
    ranks = 'for RANK in 0 1; do RANK=$RANK "$@" & pids="$pids $!"; done; wait $pids'
    run = [*RUN, "--server", server.url, "--on-stall", "kill", "--grace", "1", "--", "python"]
    variables = {"MASTER_ADDR": "localhost", "MASTER_PORT": 29500, "WORLD_SIZE": 2}
    variables |= {"FRAMEWORK": "torch", "CULPRIT": 1, "PAUSE": 8}
    variables |= {"STALLWATCH_TOKEN": SITE_TOKEN, "STALLWATCH_WEBHOOK": ""}

    def job_on(name, *script):
        command = ["sh", "-c", ranks, "sh", *run, *script]
        return cluster.start(cluster.folder / name, command, variables, name)

    with job_on("node-a", "healthy.py", "steady") as healthy, job_on("node-b", *UNEVEN) as hung:
        assert hung.incident("uneven_batches")["hosts"] == ["node-b"]
        assert (hung.finish(), healthy.finish()) == (124, 0), healthy.story()
        assert healthy.document()["job"]["hosts"] == ["node-a"]


def test_a_launcher_none_of_whose_ranks_can_report_is_left_alone(cluster):
    for name in NODES:
        cluster.refuse_connections(name, 8700)
    options = "--listen", "8700", "--stall-after", "1", "--on-stall", "kill"
    with start(cluster, "mpi4py", *options, script=("healthy.py", "steady"), PAUSE=5) as job:
        assert job.finish() == 0, job.story()
        assert job.incidents() == []
        assert "no rank has reported" in job.stderr


def test_doctor_speaks_once_for_each_node_and_names_the_one_that_is_cut_off(cluster):
    cluster.refuse_connections("node-b", 8700)
    doctors = [program("mpiexec"), "-hosts", "node-a:2,node-b:1", STALLWATCH, "doctor", "--json"]
    command = [*RUN, "--listen", "8700", "--", *doctors]
    with cluster.start(cluster.folder / "job", command, {}) as job:
        assert job.finish() == 1
        answers = sorted(map(json.loads, re.findall(r"(?m)^\{.*", job.stdout)), key=str)
        assert job.events() == []
    failures = [
        (answer["host"], [c["topic"] for c in answer["checks"] if c["verdict"] == "failed"])
        for answer in answers
    ]
    assert failures == [("node-a", []), ("node-b", ["server"])]
