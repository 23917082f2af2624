"""Healthy training for TRAIN_S, with checkpoints, a rank that idles, and names that never recur."""

import hashlib
import os
import random
import time

import anyframework
import numpy

import stallwatch

STEP_S, BATCHES = 0.2, 200
world = anyframework.init()
shared, own = random.Random(0), random.Random(world.rank + 1)


def compute(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        hashlib.pbkdf2_hmac("sha256", b"", b"", 2_000)


def shard(count):
    for _ in range(count):
        yield numpy.full((8, own.randint(50, 150)), own.random())


planned_s, epoch = float(os.environ["TRAIN_S"]), 0
while planned_s > 0:
    count = min(BATCHES, int(planned_s / STEP_S) + 1)
    for index, _batch in enumerate(stallwatch.track(shard(count))):
        time.sleep(STEP_S * own.uniform(0.9, 1.1))
        world.allreduce("gradients")
        world.allreduce(f"metric {epoch}.{index}")
    rank, pause, seconds = shared.randrange(world.size), shared.random(), shared.uniform(1, 25)
    if pause < 0.2:
        time.sleep(seconds * (world.rank == rank))
    elif pause < 0.4:
        compute(seconds / 2 * (world.rank == rank))
    world.barrier()
    planned_s, epoch = planned_s - count * STEP_S, epoch + 1
world.finish()
