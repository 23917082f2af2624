"""Starts its second rank itself, which is slow to come or never does.

As a ``child`` it runs this script again, as Lightning has it do. Else multiprocessing starts both.
"""

import multiprocessing
import os
import subprocess
import sys
import threading
import time

from anyframework import OUT, PAUSE

how, fate = sys.argv[1:]


def train(rank):
    import mpi4py.MPI  # noqa: F401  # As Lightning does, to see whether mpirun has started it.
    import torch
    import torch.distributed as dist

    if rank == 1 and fate == "slow":
        time.sleep(PAUSE)
    elif rank == 1:
        threading.Event().wait()  # <- lock
    dist.init_process_group("gloo", f"file://{OUT}/store", rank=rank, world_size=2)
    dist.all_reduce(torch.ones(4))
    dist.destroy_process_group()


if __name__ == "__main__":
    if how == "spawn":
        for rank in range(2):
            multiprocessing.get_context("spawn").Process(target=train, args=(rank,)).start()
    elif "LOCAL_RANK" in os.environ:
        train(1)
    else:
        with subprocess.Popen([sys.executable, *sys.argv], env={**os.environ, "LOCAL_RANK": "1"}):
            train(0)
