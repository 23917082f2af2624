import subprocess
import sys
from pathlib import Path

import pytest

from tests.frameworks.probed import ProbedJob, Seen
from tests.support import jobs
from tests.support.tools import STALLWATCH, tool_environment

WAITS = {
    "allreduce_buffer": Seen("Allreduce"),
    "allgather_pickle": Seen("allgather"),
    "bcast_by_keyword": Seen("bcast", "root", 1),
    "gather_to_root": Seen("gather", "all", 0),
    "unbound_method": Seen("Barrier"),
    "split": Seen("Split"),
    "derived": Seen("Barrier", group="communicator"),
    "cartesian": Seen("neighbor_allgather", "none", group="communicator"),
    "nonblocking": Seen("Ibarrier"),
    "any_source": Seen("recv", "recv"),
    "synchronous_send": Seen("Ssend", "send", 1),
    "exchange": Seen("sendrecv", "recv", 1),
    "waitall": Seen("irecv", "recv", 1),
    "persistent": Seen("Recv_init", "recv", 1),
    "probe": Seen("probe", "probe", 1),
    "subclass": Seen("Bcast", "root", 1),
}


@pytest.mark.parametrize("environment", [None, "py38"])
def test_every_operation_is_seen_with_its_peer_and_line(environment, tmp_path):
    folder = tool_environment(environment) / "bin" if environment else Path(sys.executable).parent
    command = [folder / "mpiexec", "-n", "2", folder / "python", "mpi_waits.py"]
    with ProbedJob(tmp_path, [(command, {})]) as job:
        job.expect_waits(WAITS)
        job.finish()
        job.assert_level()


def test_an_error_of_mpi_reads_the_same(tmp_path):
    script = "from mpi4py import MPI\nMPI.COMM_WORLD.Allreduce(bytearray(4), 'no buffer')"
    plain, watched = (
        subprocess.run(
            [*run, sys.executable, "-c", script],
            env=jobs.job_environment(tmp_path),
            capture_output=True,
            text=True,
        )
        for run in ([], [STALLWATCH, "run", "--"])
    )
    assert plain.returncode == watched.returncode == 1
    assert plain.stderr in watched.stderr


def test_horovod_takes_a_watched_communicator(tmp_path):
    (tmp_path / "train.py").write_text(
        "from mpi4py import MPI\n"
        "import horovod.torch as hvd\n"
        "hvd.init(comm=MPI.COMM_WORLD.Dup())\n"
        "assert hvd.allgather_object(hvd.rank()) == [0, 1]\n"
    )
    with jobs.start(tmp_path, tmp_path / "train.py", "horovod", ranks=2) as job:
        assert job.finish() == 0, job.story()
    assert job.document()["job"]["watched"] == 2
