"""A whole training script under mpi4py, with NumPy alone."""

import os
import sys
import time

import numpy
from mpi4py import MPI

comm = MPI.COMM_WORLD
is_culprit, moment = comm.rank == int(os.environ["CULPRIT"]), int(os.environ["MOMENT"])
weights, batches = numpy.zeros(8), numpy.ones((moment + 5, 8))


def learn(batch):
    time.sleep(0.02)
    gradient = weights - batch
    comm.Allreduce(MPI.IN_PLACE, gradient)
    weights[:] -= 0.01 * gradient


def train_epoch():
    for batch in batches:
        learn(batch)


def save():
    shards = comm.allgather(weights)
    if comm.rank == 0:
        numpy.save(f"{os.environ['OUT']}/weights", shards)


def healthy():
    for epoch in range(9):
        train_epoch()
        losses = comm.gather(weights.sum())
        if comm.rank == 0:
            print(losses)
        save()
        if comm.allreduce(is_culprit and epoch == 7, op=MPI.LOR):
            break


def saves_its_own_best():
    for epoch in range(3):
        train_epoch()
        if is_culprit and epoch == 1:
            save()  # <- save


def waits_under_a_guard():
    """The extra barrier pairs with the others' next one."""
    for _ in range(2):
        train_epoch()
        if comm.rank == 0:
            comm.Barrier()  # <- wait
        comm.Barrier()


def stops_on_one_rank():
    for index, batch in enumerate(batches):
        learn(batch)
        if is_culprit and index == moment:  # <- stop
            break
    save()


globals()[sys.argv[1]]()
