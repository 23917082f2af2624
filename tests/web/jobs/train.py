"""Trains until the file ``stall`` appears in OUT. In the next epoch, rank 2 is a batch short."""

import os
import time

import numpy
from mpi4py import MPI

import stallwatch

world = MPI.COMM_WORLD
gradients = numpy.ones(64)
is_cut_short = False

while True:
    batches = [numpy.ones((32, 8))] * (9 if is_cut_short and world.rank == 2 else 10)
    for batch in stallwatch.track(batches):
        time.sleep(0.02)
        world.Allreduce(MPI.IN_PLACE, gradients, MPI.MAX)  # <- gradients
        stallwatch.step(samples=len(batch), tokens=batch.size)
    world.Barrier()  # <- epoch
    with stallwatch.phase("checkpoint"):
        numpy.save(os.path.join(os.environ["OUT"], f"weights-{world.rank}"), gradients)
    is_cut_short = world.bcast(os.path.exists(os.path.join(os.environ["OUT"], "stall")))
