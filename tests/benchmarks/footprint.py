"""Start-up and the sidecar. Targets: 10 ms a Python process; 1 s a run; 0.5% of a core, 50 MB."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import stallwatch
from tests.support import jobs
from tests.support.tools import STALLWATCH

_BOOT = Path(stallwatch.__file__).parent / "_boot"
_SIDECAR_WATCHED_S = 40
_BUSY_RANKS = """
import array
from mpi4py import MPI

values = array.array("d", [0] * 1000)
while True:
    for _ in range(60):
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, values)
    sum(range(100_000))
    MPI.COMM_WORLD.Barrier()
"""


def timed(command, environment):
    """Until the command prints the time, and until it has ended."""
    began = time.monotonic()
    done = subprocess.run(command, env=environment, capture_output=True, check=True)
    return float(done.stdout) - began, time.monotonic() - began


def added(plain, watched, pairs):
    both = [(timed(*plain), timed(*watched)) for _ in range(pairs)]
    return [statistics.median(b[part] - a[part] for a, b in both) for part in (0, 1)]


def start_up(folder):
    python = [sys.executable, "-c", "import time; print(time.monotonic())"]
    plain = jobs.job_environment(folder, PYTHONPATH="")
    probed = {"PYTHONPATH": str(_BOOT), "STALLWATCH_JOB_ID": "x", "STALLWATCH_SHM_DIR": str(folder)}
    _, whole = added((python, plain), (python, plain | probed), 100)
    print(f"added to each Python process      {whole * 1000:6.1f} ms")
    before, whole = added((python, plain), ([STALLWATCH, "run", "--", *python], plain), 20)
    print(f"run, until the command starts     {before:6.2f} s")
    print(f"run, in all, for an empty script  {whole:6.2f} s")


def sidecar(folder):
    (folder / "busy.py").write_text(_BUSY_RANKS)
    with jobs.start(folder, folder / "busy.py", ranks=8) as job:
        job.await_watching()
        (process,) = [p for p in job.processes_running("agent.sidecar") if "-m" in p.cmdline()]
        time.sleep(5)
        before = sum(process.cpu_times()[:4])
        time.sleep(_SIDECAR_WATCHED_S)
        share = (sum(process.cpu_times()[:4]) - before) / _SIDECAR_WATCHED_S
        megabytes = process.memory_info().rss / 1e6
    print(f"sidecar of 8 busy ranks           {share:6.2%} of a core, {megabytes:.0f} MB")


def main():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        start_up(Path(folder))
        sidecar(Path(folder))


if __name__ == "__main__":
    main()
