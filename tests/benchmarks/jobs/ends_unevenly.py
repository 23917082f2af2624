"""Trains for STEPS steps. The rank SHORT, if there is one, takes one fewer and hangs the job."""

import os
import time

import numpy

import stallwatch

STEPS, SHORT = int(os.environ["STEPS"]), int(os.environ.get("SHORT", -1))


def batches(rank):
    """A stream, so that no length gives the fault away beforehand."""
    for number in range(STEPS - (rank == SHORT)):
        time.sleep(0.1)
        yield numpy.full((8, 4), rank + number, dtype="float32")


def with_mpi4py():
    from mpi4py import MPI

    world, weights = MPI.COMM_WORLD, numpy.zeros(4, dtype="float32")
    for batch in stallwatch.track(batches(world.rank)):
        gradient = batch.mean(axis=0)
        world.Allreduce(MPI.IN_PLACE, gradient)
        weights += gradient
    world.Barrier()
    if world.rank == 0:
        print(weights.sum())


def with_horovod():
    import horovod.torch as hvd
    import torch

    hvd.init()
    weights = [torch.zeros(4, requires_grad=True) for _ in range(int(os.environ["TENSORS"]))]
    names = [(f"encoder.layers.{n}.attention.weight", w) for n, w in enumerate(weights)]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, lr=0.1), named_parameters=names)
    for batch in stallwatch.track(batches(hvd.rank())):
        optimizer.zero_grad()
        loss = (torch.stack(weights) @ torch.from_numpy(batch).T).sum()
        loss.backward()
        optimizer.step()
    hvd.allreduce(loss.detach(), name="avg_loss")


with_mpi4py() if os.environ["FRAMEWORK"] == "mpi4py" else with_horovod()
