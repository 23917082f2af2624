"""Rank 1 waits for a line on the pipe ``release`` in OUT, inside a phase named by the argument."""

import os
import sys
import time

from mpi4py import MPI

import stallwatch

world = MPI.COMM_WORLD


def await_release():
    with stallwatch.phase(sys.argv[1]), open(os.path.join(os.environ["OUT"], "release")) as pipe:
        pipe.readline()


for step in range(100_000):
    if step == 20 and world.rank == 1:
        await_release()
    time.sleep(0.02)
    world.Barrier()
    stallwatch.step()
