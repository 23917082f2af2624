"""Starts two ranks itself, of which the second has one batch less."""

import os
import sys

import torch
import torch.distributed as dist


def train(rank, port):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    dist.init_process_group("gloo", rank=rank, world_size=2)
    for _ in range(6 - rank):
        dist.all_reduce(torch.ones(4))
    dist.barrier()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, (sys.argv[2],), 2, start_method=sys.argv[1])
