"""Rank 1 of a gloo job goes wrong in the way that the first argument names."""

import atexit
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

fault, store = sys.argv[1:]
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
model = torch.nn.Linear(4, 1)


@atexit.register
def dump():
    recorder = torch._C._distributed_c10d
    for name, data in (
        ("pickled", recorder._dump_fr_trace),
        ("json", recorder._dump_fr_trace_json),
    ):
        Path(store).with_name(name).joinpath(f"rank_{rank}").write_bytes(data())


if fault == "fewer_batches":
    model = torch.nn.parallel.DistributedDataParallel(model)
for _ in range(3):
    model(torch.ones(4)).sum().backward()
dist.barrier()

# Shortened only now, so that a slow start cannot time out.
timeout = timedelta(seconds=1)
dist.distributed_c10d._set_pg_timeout(timeout)
if fault == "fewer_batches":
    if rank != 1:
        model(torch.ones(4)).sum().backward()
    dist.barrier()
elif fault == "other_collective":
    if rank != 1:
        dist.all_reduce(torch.ones(4))
    dist.barrier()
elif rank == 1:
    sys.stdin.read()
else:
    dist.monitored_barrier(timeout=timeout, wait_all_ranks=True)
