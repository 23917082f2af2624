"""Horovod where CUDA has started. The stand-in for a sync spins without the GIL."""

import hashlib
import sys
import time

import anyframework
import torch
from anyframework import CULPRIT, MOMENT, PAUSE

busy_until = 0.0


def synchronize():
    while time.monotonic() < busy_until:
        hashlib.pbkdf2_hmac("sha256", b"", b"", 50_000)


torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, synchronize
world = anyframework.init()
for step in range(MOMENT + 5):
    world.allreduce("gradients")
    if (step, world.rank) == (MOMENT, CULPRIT):
        busy_until = time.monotonic() + (3600 if sys.argv[1] == "hangs" else PAUSE)
    torch.cuda.synchronize()  # <- synchronize
