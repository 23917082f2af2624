"""Every rank has as many batches, but one's loader leaves threads behind, which spin."""

import threading
import time

import anyframework
from anyframework import CULPRIT, MOMENT

world = anyframework.init()
epoch_over = threading.Event()


def enqueue():
    epoch_over.wait()
    any(epoch_over is None for _ in iter(int, 1))  # <- spin


def prepare_batch():
    for _ in range(10):
        time.sleep(0.002)


if world.rank == CULPRIT:
    for _ in range(12):
        threading.Thread(target=enqueue, name="loader", daemon=True).start()
for _ in range(100):
    for _ in range(100 + MOMENT):
        prepare_batch()
        world.allreduce("gradients")
    epoch_over.set()
