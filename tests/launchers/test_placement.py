"""What is read from commands and variables, and how the server follows ranks that come and go."""

import os
import shlex
import socket

import psutil
import pytest

from stallwatch._launch import shared_job_id
from stallwatch_agent.errors import UserError
from stallwatch_agent.sidecar.settings import host_name
from stallwatch_agent.wire.report import VERSION, Ending, JobInfo, RankReport, Report
from stallwatch_cli.running.addresses import advertised_url, interface_addresses, listen_on
from stallwatch_cli.running.launchers import other_nodes, part_of
from stallwatch_server.diagnosis.model import Options
from stallwatch_server.jobs.state import JobState
from tests.support.diagnosing import diagnose

STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "2", "SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}
TORCHRUN = {"RANK": "0", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "1", "MASTER_ADDR": "a"}


@pytest.mark.parametrize(
    ("line", "variables", "hosts"),
    [
        ("python train.py -H a,b", {}, None),
        ("mpiexec -n 4 python train.py --hosts a", {}, None),
        ("horovodrun -np 4 -H localhost:4 python train.py", {}, None),
        ("horovodrun -np 4 -H a:2,me@b:2 python train.py", {}, ["a", "b"]),
        ("horovodrun --host-discovery-script find.sh python train.py", {}, []),
        ("env A=1 /opt/mpirun.openmpi --host=a,127.0.0.1 prog", {}, ["a"]),
        ("torchrun --nproc-per-node 8 train.py --nnodes 2", {}, None),
        ("torchrun --nnodes=2 --master_addr localhost train.py", {}, None),
        ("python -m torch.distributed.run --nnodes 1:4 --rdzv_endpoint a:29400 t.py", {}, ["a"]),
        ("torchrun train.py", {"PET_NNODES": "2", "PET_MASTER_ADDR": "a"}, ["a"]),
        ("srun python train.py", {}, []),
        ("bash job.sh", {"SLURM_JOB_NUM_NODES": "2"}, []),
        ("python t.py", {"PMI_RANK": "0", "PMI_SIZE": "4", "MPI_LOCALNRANKS": "2"}, []),
        ("python t.py", {"PMI_RANK": "0", "PMI_SIZE": "4", "MPI_LOCALNRANKS": "4"}, None),
        ("mpiexec -H", {}, None),
        ("mpiexec -n 4 python -m train --host db", {}, None),
        ("mpiexec -n 4 --oversubscribe python -m train --host db", {}, None),
        ("mpiexec -n 4 ./train -f settings.yaml", {}, None),
        ("mpiexec -hosts a ./train --hosts db", {}, ["a"]),
        ("mpirun --mca btl tcp --oversubscribe -x A -H a ./train", {}, ["a"]),
        ("mpiexec -genv START go.sh -genv A=1 -hosts a ./train", {}, ["a"]),
        ("mpirun -H a python lead.py --host db : -H b ./work : -H localhost ./log", {}, ["a", "b"]),
        ("torchrun --nproc-per-node 2 -m train --nnodes 2 --master-addr a", {}, None),
        ("torchrun -m --nnodes 2 --master-addr a train", {}, ["a"]),
    ],
)
def test_whether_a_job_leaves_the_node(line, variables, hosts):
    assert other_nodes(shlex.split(line), variables) == hosts


def test_host_files_are_read_and_pipes_left_to_the_launcher(tmp_path):
    (tmp_path / "hosts").write_bytes(b"\xef\xbb\xbfa slots=2\r\n# spare\r\n\r\n  b:4")
    os.mkfifo(tmp_path / "pipe")
    assert other_nodes(["mpirun", "--hostfile", str(tmp_path / "hosts"), "x"], {}) == ["a", "b"]
    assert other_nodes(["mpirun", "--hostfile", str(tmp_path / "pipe"), "x"], {}) == []


def test_ids_agree_within_a_job_and_differ_between_jobs():
    assert shared_job_id(STEP) == "slurm-7.2"
    first = {**TORCHRUN, "MASTER_PORT": "1"}
    assert shared_job_id(first) == shared_job_id({**first, "RANK": "1", "LOCAL_RANK": "1"})
    others = [{"MASTER_PORT": "2"}, {"MASTER_ADDR": "b"}, {"SLURM_JOB_ID": "8"}, STEP]
    assert len({shared_job_id(first | other) for other in [{}, *others]}) == 5
    # Open MPI starts its daemons as a step, but not the ranks on its own node.
    rank = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2", "PMIX_NAMESPACE": "n@1"}
    assert shared_job_id(rank | STEP) == shared_job_id(rank | {"SLURM_JOB_ID": "7"})


def test_a_command_in_an_interactive_step_is_a_job_of_its_own():
    assert part_of(["python"], STEP | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}) is None


def test_each_nodes_torchrun_is_a_part_unless_a_launcher_starts_them_all():
    def part(line):
        return part_of(shlex.split(line), {})

    first = part("torchrun --nnodes=2 --master-addr=a train.py")
    second = part("torchrun --node_rank 1 --master_addr a --nnodes 2 train.py")
    assert (first.job_id, first.number, second.number) == (second.job_id, 0, 1)
    assert part("torchrun --nnodes=2 --master-addr=b train.py").job_id != first.job_id
    assert part("srun torchrun --nnodes=2 train.py") is None
    assert part("torchrun --standalone --no-python train --nnodes=2") is None


def test_the_batch_nodes_name_does_not_follow_ranks_through_ssh():
    forwarded = {"SLURMD_NODENAME": "n1", "STALLWATCH_RUNNER": "another host"}
    assert host_name(forwarded) == os.uname().nodename
    assert host_name(forwarded | STEP) == "n1"


@pytest.mark.parametrize("address", ["127.0.0.1:x", "127.0.0.1:70000", "::1", "127.0.0.1:²"])
def test_a_wrong_listen_address_is_refused(address):
    with pytest.raises(UserError, match="--listen takes"):
        listen_on(address, "127.0.0.1")


@pytest.mark.parametrize("address", ["http://a", "a b", "me@a", "a/b", "a:0", "a:x", "é", ""])
def test_a_wrong_advertised_address_is_refused(address):
    with listen_on(None, "127.0.0.1") as listener, pytest.raises(UserError, match="--advertise"):
        advertised_url(listener, address, [])


def test_the_interfaces_addresses_are_those_that_psutil_finds():
    ipv4 = (
        next((each.address for each in entries if each.family == socket.AF_INET), None)
        for name, entries in psutil.net_if_addrs().items()
        if ":" not in name
    )
    assert sorted(interface_addresses()) == sorted(filter(None, ipv4))


class Reports:
    def __init__(self):
        self.state = JobState("job", JobInfo(name="job"))
        self._number = 0

    def send(self, now, node, places, age_s=100, last=False, ending=None, **more):
        self._number += 1
        fields = {"framework": "torch.distributed", "operations": 9, "age_s": age_s, **more}
        ranks = tuple(
            RankReport(rank=rank, world_size=size, pid=int(now - age_s) + 1000 + rank, **fields)
            for rank, size in places
        )
        report = Report(
            version=VERSION,
            job=JobInfo(name="job"),
            node=node,
            host=node,
            sidecar=1,
            number=self._number,
            interval_s=1,
            last=last,
            ending=ending,
            ranks=ranks,
        )
        assert self.state.apply(report, now)
        return self.state.views()[0]


@pytest.mark.parametrize(
    ("differences", "beside_a_larger_world", "pages"),
    [
        pytest.param({}, False, ["startup_stall"], id="by mistake"),
        pytest.param({"launched_as": None}, False, [], id="a sweep"),
        pytest.param({"operations": 2}, False, [], id="engines that only met at their start"),
        pytest.param({}, True, [], id="the helpers of ranks"),
    ],
)
def test_processes_of_one_launch_that_each_meet_alone(differences, beside_a_larger_world, pages):
    reports = Reports()
    for number, node in enumerate("ab"):
        alone = {"meeting": node, "steps": 9, "launched_as": (number, 2)} | differences
        reports.send(0, node, [(0, 1)], launch="one", **alone)
    if beside_a_larger_world:
        reports.send(0, "c", [(0, 2), (1, 2)], launch="one")
    diagnoses = [diagnose(view, 0, Options()) for view in reports.state.views()]
    assert [finding.kind for each in diagnoses for finding in each.findings] == pages


def test_a_later_job_with_the_same_id_inherits_nothing():
    reports = Reports()
    killed = Ending(status=124, by_stallwatch=True, whole_job=False)
    reports.send(0, "a", [(0, 2)], last=True, ending=killed, stage="exited")
    reports.send(0, "b", [(1, 2)])
    job = reports.send(60, "c", [(0, 2), (1, 2)], age_s=2)
    assert (job.attempt, [node.id for node in job.nodes], job.doubles) == (1, ["c"], [])
    assert diagnose(job, 60, Options()).state == "running"


GONE = {"stage": "exited", "last": True}
LAUNCHER_FAILS = {"ending": Ending(status=9), "last": True}


def test_a_failed_launcher_awaits_the_first_reports_of_its_nodes():
    reports = Reports()
    job = reports.send(0, "head", [], **LAUNCHER_FAILS)
    assert [diagnose(job, now, Options()).state for now in (1, 5)] == ["starting", "failed"]


def test_a_rank_that_was_found_gone_may_have_been_the_first_to_go():
    reports = Reports()
    reports.send(0, "head", [], **LAUNCHER_FAILS)
    reports.send(0, "a", [(0, 2)], waiting=True, started=1, operations=10, **GONE)
    job = reports.send(3, "b", [(1, 2)], **GONE)
    (finding,) = diagnose(job, 3, Options()).findings
    assert (finding.kind, finding.ranks, finding.severity) == ("rank_failed", (1,), "page")


@pytest.mark.parametrize("status", [None, -9])
def test_a_rank_that_was_killed_beside_unheard_ones_pages_but_is_not_proven_first(status):
    reports = Reports()
    reports.send(0, "head", [], **LAUNCHER_FAILS)
    job = reports.send(0, "b", [(1, 2)], status=status, **GONE)
    (finding,) = diagnose(job, 5, Options()).findings
    assert (finding.ranks, finding.severity, finding.certainty) == ((1,), "page", "likely")
    assert "have not reported" in finding.summary


def test_an_elastic_job_leaves_a_lost_node_behind():
    reports = Reports()
    reports.send(0, "a", [(0, 3)], elastic=True)
    reports.send(0, "b", [(1, 3), (2, 3)], elastic=True)
    job = reports.send(20, "a", [(0, 3)], age_s=120, elastic=True)
    assert sorted(job.ranks) == [0, 1, 2]
    job = reports.send(21, "a", [(0, 1)], age_s=121, elastic=True, generation=1)
    assert (job.world_size, sorted(job.ranks), job.doubles) == (1, [0], [])


@pytest.mark.parametrize(("is_waiting", "certainty"), [(True, "proven"), (False, "likely")])
def test_a_late_report_does_not_shift_the_blame_to_a_rank_that_was_cleared_up(
    is_waiting, certainty
):
    reports = Reports()
    killed = {"stage": "exited", "status": -9, "last": True}
    reports.send(0, "a", [(0, 2)], waiting=is_waiting, operations=10, **killed)
    job = reports.send(0.8, "b", [(1, 2)], **killed)
    (finding,) = diagnose(job, 1, Options()).findings
    assert (finding.kind, finding.ranks, finding.certainty) == ("rank_failed", (1,), certainty)
    assert ("may have begun with rank 0" in finding.summary) == (certainty == "likely")


def test_a_newcomer_to_an_elastic_job_may_wait_while_the_others_train():
    reports = Reports()
    reports.send(0, "a", [(0, 1)], elastic=True)
    job = reports.send(0, "b", [(1, 2)], stage="joining", operations=0, quiet_s=90, silent_s=90)
    assert diagnose(job, 0, Options()).findings == ()


def test_a_node_that_is_lost_while_the_ranks_join_is_named():
    reports = Reports()
    joining = {"stage": "joining", "operations": 0}
    reports.send(0, "b", [(1, 2)], **joining)
    job = reports.send(70, "a", [(0, 2)], quiet_s=70, **joining)
    (finding,) = diagnose(job, 70, Options()).findings
    assert (finding.kind, finding.ranks, finding.severity) == ("node_lost", (1,), "page")


def test_a_job_is_over_once_the_other_nodes_have_had_their_say():
    reports = Reports()
    reports.send(0, "b", [(1, 2)])
    job = reports.send(0.1, "a", [(0, 2)], last=True, ending=Ending(status=0), stage="exited")
    assert diagnose(job, 0.2, Options()).state == "running"
    assert diagnose(job, 5, Options()).state == "finished"
