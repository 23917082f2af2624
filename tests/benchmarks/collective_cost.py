"""What the probe adds to an mpi4py collective, in empty Python calls. Target: at most 15.

One watched process times the wrapped and the real method in alternating rounds.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import jobs
from tests.support.tools import STALLWATCH

SCRIPT = """
import array, statistics, time
from mpi4py import MPI

comm, values, CALLS = MPI.COMM_WORLD, array.array("d", [1]), range(500)

def empty():
    pass

def empty_calls(_):
    for _ in CALLS:
        empty()

def allreduce(method):
    for _ in CALLS:
        method(comm, MPI.IN_PLACE, values)

def broadcast(method):
    for _ in CALLS:
        method(comm, values, 0)

def helper(method):
    method(comm, MPI.IN_PLACE, values)

def allreduce_in_a_helper(method):
    for _ in CALLS:
        helper(method)

def timed(loop, method=None):
    began = time.perf_counter()
    loop(method)
    return (time.perf_counter() - began) / len(CALLS)

for loop in (allreduce, broadcast, allreduce_in_a_helper):
    watched = MPI.Comm.Bcast if loop is broadcast else MPI.Comm.Allreduce
    rounds = [
        (timed(loop, watched) - timed(loop, watched.__wrapped__), timed(empty_calls))
        for _ in range(600)
    ]
    added, call = map(statistics.median, zip(*rounds))
    label = loop.__name__.replace("_", " ")
    print(f"{label:<24}{added * 1e6:>7.2f} us{added / call:>14.1f}")
"""


def main():
    print(f"{'':<24}{'added':>10}{'empty calls':>14}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "timed.py").write_text(SCRIPT)
        command = [STALLWATCH, "run", "--", sys.executable, "timed.py"]
        environment = jobs.job_environment(folder)
        subprocess.run(command, env=environment, cwd=folder, stderr=subprocess.DEVNULL, check=True)


if __name__ == "__main__":
    main()
