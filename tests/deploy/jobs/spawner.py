"""Starts its own ranks, with no launcher to name the job."""

import multiprocessing
import os

import torch
import torch.distributed as dist


def train(rank):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")

    dist.init_process_group("gloo", rank=rank, world_size=2)
    if rank == 1:
        dist.recv(torch.ones(1), 0)
    else:
        dist.barrier()


for rank in range(2):
    multiprocessing.get_context("fork").Process(target=train, args=[rank]).start()
