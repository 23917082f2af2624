"""Horovod where CUDA has started, and one rank's GPU is busy for a while or for good."""

import sys

import anyframework
import cuda_stand_in
import torch
from anyframework import CULPRIT, MOMENT, PAUSE

world = anyframework.init()
for step in range(MOMENT + 5):
    world.allreduce("gradients")
    if (step, world.rank) == (MOMENT, CULPRIT):
        cuda_stand_in.run_kernel(3600 if sys.argv[1] == "hangs" else PAUSE)
    torch.cuda.synchronize()  # <- synchronize
