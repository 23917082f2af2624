"""One rank's data set skips to the next usable sample, and has none left to skip to."""

import sys

import anyframework
import torch
from anyframework import CULPRIT

world = anyframework.init()


class Clips(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        while index >= 60 and world.rank == CULPRIT:
            index = min(index + 1, 99)
        return index


for _ in torch.utils.data.DataLoader(Clips(), batch_size=2, num_workers=int(sys.argv[1])):
    world.allreduce("gradients")
