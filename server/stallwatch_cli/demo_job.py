"""Fits a line by data-parallel gradient descent. It has a classic bug: one shard is shorter."""

import array
import random

from mpi4py import MPI

comm = MPI.COMM_WORLD
BATCH_SIZE = 32
samples = 9 * BATCH_SIZE if comm.rank == 2 else 10 * BATCH_SIZE
inputs = [random.uniform(-1, 1) for _ in range(samples)]
batches = [inputs[start : start + BATCH_SIZE] for start in range(0, samples, BATCH_SIZE)]
weight = 0.0

for number, batch in enumerate(batches, 1):
    gradient = array.array("d", [sum((weight - 3) * x * x for x in batch) / len(batch)])
    comm.Allreduce(MPI.IN_PLACE, gradient)
    weight -= gradient[0] / comm.size
    if comm.rank == 0:
        print(f"batch {number}: weight {weight:.3f}", flush=True)

comm.Barrier()
print("done")
