"""Start-up, and what watching a healthy job costs its node.

Targets: 10 ms a Python process; 1 s a run; for the sidecar 0.5% of a core and 50 MB.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import stallwatch
from tests.support import jobs
from tests.support.tools import STALLWATCH

_BOOT = Path(stallwatch.__file__).parent / "_boot"
_EARLY_S, _LATER_S = 30, 60
_PRINTS_THE_TIME = "import time; print(time.monotonic())"
_BUSY_RANKS = """
import array, os, time
from mpi4py import MPI

values = array.array("d", [0] * 1000)
while True:
    for _ in range(60):
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, values)
    sum(range(100_000))
    if MPI.COMM_WORLD.rank == 1 and os.path.exists("hang"):
        os.write(1, str(time.monotonic()).encode())
        MPI.COMM_WORLD.Recv(values, source=0)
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
    python = [sys.executable, "-c", _PRINTS_THE_TIME]
    rank = [sys.executable, "-c", f"from mpi4py import MPI; {_PRINTS_THE_TIME}"]
    plain = jobs.job_environment(folder, PYTHONPATH="")
    probed = {"PYTHONPATH": str(_BOOT), "STALLWATCH_JOB_ID": "x", "STALLWATCH_SHM_DIR": str(folder)}
    _, whole = added((python, plain), (python, plain | probed), 100)
    print(f"added to each Python process      {whole * 1000:6.1f} ms")
    _, whole = added((rank, plain), (rank, plain | probed), 100)
    print(f"added to a rank of mpi4py         {whole * 1000:6.1f} ms")
    before, whole = added((python, plain), ([STALLWATCH, "run", "--", *python], plain), 20)
    print(f"run, until the command starts     {before:6.2f} s")
    print(f"run, in all, for an empty script  {whole:6.2f} s")


def shares_of_a_core(processes, seconds):
    def used():
        return [sum(process.cpu_times()[:4]) for process in processes]

    before, began = used(), time.monotonic()
    time.sleep(seconds)
    return [(b - a) / (time.monotonic() - began) for a, b in zip(before, used(), strict=True)]


def steady_state(folder):
    (folder / "busy.py").write_text(_BUSY_RANKS)
    with jobs.start(folder, folder / "busy.py", ranks=8) as job:
        job.await_watching()
        (sidecar,) = [p for p in job.processes_running("agent.sidecar") if "-m" in p.cmdline()]
        (server,) = job.processes_running("stallwatch_server.app.embedded")
        watchers = {
            "sidecar of 8 busy ranks": sidecar,
            "run itself": psutil.Process(job.process.pid),
            "embedded server": server,
        }
        time.sleep(5)
        early, later = (shares_of_a_core(watchers.values(), s) for s in (_EARLY_S, _LATER_S))
        for (name, process), first, share in zip(watchers.items(), early, later, strict=True):
            megabytes = process.memory_info().rss / 1e6
            print(
                f"{name:<33} {share:6.2%} of a core, {megabytes:.0f} MB "
                f"({first:.2%} in the first {_EARLY_S} s)"
            )
        hang(job)


def hang(job):
    """What the watchers save on a healthy job must not delay the news of its deadlock."""
    (job.folder / "hang").touch()
    paged_at = shown_at = None
    while not (paged_at and shown_at):
        job.wait_for(lambda: job.stdout, "the hang")
        paged_at = paged_at or (job.pages() and time.monotonic())
        shown_at = shown_at or ("(proven" in job.stderr and time.monotonic())
        assert time.monotonic() < float(job.stdout) + 60, job.story()
        time.sleep(0.02)
    print(f"from a deadlock to its page       {paged_at - float(job.stdout):6.2f} s")
    print(f"from a deadlock to the terminal   {shown_at - float(job.stdout):6.2f} s")


def main():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        start_up(Path(folder))
        steady_state(Path(folder))


if __name__ == "__main__":
    main()
