"""The logs of real jobs, in which rank 1 of 3 is at fault."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.logs.samples import blamed, explained, explained_dumps
from tests.support.tools import tool_environment, wait_for

JOBS = Path(__file__).parent / "jobs"


@contextlib.contextmanager
def running(command, log, **variables):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | variables
    with open(log, "ab") as file:
        options = {"env": environment, "stdin": subprocess.PIPE, "stdout": file, "stderr": file}
        with psutil.Popen(command, **options) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    for member in [*process.children(recursive=True), process]:
                        with contextlib.suppress(psutil.NoSuchProcess):
                            member.kill()


@pytest.mark.parametrize(
    ("fault", "debug", "kind", "errors"),
    [
        ("fewer_batches", "OFF", "uneven_batches", 3),
        ("other_collective", "DETAIL", "collective_mismatch", 3),
        ("asleep", "OFF", "blocked", 2),
    ],
)
def test_gloo(tmp_path, fault, debug, kind, errors):
    log = tmp_path / "job.out"
    command = [sys.executable, JOBS / "gloo_faults.py", fault, tmp_path / "store"]
    folders = [tmp_path / "pickled", tmp_path / "json"]
    for folder in folders:
        folder.mkdir()
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in "012":
            variables = {"RANK": rank, "WORLD_SIZE": "3", "TORCH_DISTRIBUTED_DEBUG": debug}
            variables["TORCH_FR_BUFFER_SIZE"] = "100"
            ranks.append(stack.enter_context(running(command, log, **variables)))
        wait_for(lambda: log.read_bytes().count(b"RuntimeError: ") >= errors, log.read_text)
        if fault == "fewer_batches":
            wait_for(lambda: all(rank.poll() is not None for rank in ranks), log.read_text)
            for folder in folders:
                found = explained_dumps(folder).verdict
                assert (found.kind, found.ranks) == ("collective_mismatch", (1,))
                assert "submitted barrier" in found.summary
    assert blamed(log.read_bytes()) == (kind, (1,)), log.read_text()


def test_horovod(tmp_path):
    log, tools = tmp_path / "job.out", tool_environment("horovod-mpi") / "bin"
    command = [tools / "mpirun", "-prepend-rank", "-np", "3"]
    command += [tools / "python", JOBS / "horovod_fewer_batches.py"]
    variables = {
        "PATH": f"{tools}:{os.environ['PATH']}",
        "HOROVOD_STALL_CHECK_TIME_SECONDS": "1",
        "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
        "UCX_TLS": "self,sm",
        "FI_TCP_IFACE": "lo",
        "HYDRA_IFACE": "lo",
    }

    def both_sides_are_listed():
        history = explained(log.read_bytes()).history
        return next((moment for moment in history if ";" in moment.what), None)

    with running(command, log, **variables):
        finding = wait_for(both_sides_are_listed, log.read_text).finding
    assert (finding.kind, finding.ranks) == ("uneven_batches", (1,))
