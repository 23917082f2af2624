"""One rank raises in torchrun's first attempts. The argument says in how many."""

import os
import sys
import time

import torch
import torch.distributed as dist
from anyframework import CULPRIT, MOMENT, OUT

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
# torchrun's own store still holds the addresses of the attempt before.
dist.init_process_group("gloo", f"file://{OUT}/store{attempt}", rank=rank, world_size=size)
for step in range(MOMENT + 20):
    if step == MOMENT + 10 and rank == CULPRIT and attempt < int(sys.argv[1]):
        raise OSError("the file server is away")  # <- raise
    time.sleep(0.05)
    dist.all_reduce(torch.ones(4))
dist.destroy_process_group()
