"""Ends right after a collective that C++ issued, with the backend's threads short of the CPU."""

import gc
import os
import sys

import torch
import torch._dynamo  # DDP imports it, and each world would do so again.
import torch.distributed as dist
from gates import finished

WORLDS = 10
RANK = int(os.environ["RANK"])


def evaluate(world):
    before = set(os.listdir("/proc/self/task"))
    store = f"file://{os.environ['GATES']}/store-{world}"
    dist.init_process_group("gloo", init_method=store, rank=RANK, world_size=2)
    for thread in set(os.listdir("/proc/self/task")) - before:
        os.sched_setscheduler(int(thread), os.SCHED_IDLE, os.sched_param(0))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(8))
    with torch.no_grad():
        model(torch.ones(2, 8))  # Broadcasts the buffers.
    return model


cores = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, {cores[RANK % len(cores)]})
gc.freeze()
for world in range(WORLDS):
    if not (child := os.fork()):
        model = evaluate(world)
        if sys.argv[1] == "destroy":
            dist.destroy_process_group()
            del model
        sys.exit()
    status = os.waitpid(child, 0)[1]
    assert status == 0, status
finished()
