"""The model and the data of the jobs that train with a library."""

import os
import time

import anyframework  # noqa: F401 (it installs the simulated device, if that is asked for)
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

CULPRIT, MOMENT, OUT = int(os.environ["CULPRIT"]), int(os.environ["MOMENT"]), os.environ["OUT"]
BATCH, BATCHES = 4, 2 * MOMENT + 6


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.expert, self.head = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, use_expert=True):
        time.sleep(0.02)
        hidden = self.body(x).relu()
        if use_expert:
            hidden = self.expert(hidden)
        return self.head(hidden)


def samples(ranks, batches=BATCHES):
    """Enough for each rank to have ``batches``."""
    x = torch.randn(ranks * batches * BATCH, 8, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, (x[:, 0] > 0).long())


def sharded_loader(rank, ranks, batches=BATCHES, workers=0):
    data = samples(ranks, batches)
    sampler = DistributedSampler(data, ranks, rank, shuffle=False)
    return DataLoader(data, BATCH, sampler=sampler, num_workers=workers)


class Stream(IterableDataset):
    """A rank's own files. The culprit's are two batches short."""

    def __init__(self, rank):
        self.rows = samples(1, BATCHES - 2 * (rank == CULPRIT))

    def __iter__(self):
        yield from self.rows


def is_odd(rank, index):
    """Stands for what one rank alone meets, once: a bad loss, a time limit, a rare input."""
    return (rank, index) == (CULPRIT, MOMENT)
