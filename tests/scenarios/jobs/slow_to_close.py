"""Healthy: one rank's iterator waits in native code as it is freed, as tf.data's sometimes does."""

import functools
import threading

import anyframework
from anyframework import CULPRIT, MOMENT, PAUSE

import stallwatch

world = anyframework.init()
held = threading.Lock()
held.acquire()


class SlowToClose(map):
    __del__ = staticmethod(functools.partial(held.acquire, timeout=2 * PAUSE))


class Batches:
    def __iter__(self):
        is_slow = epoch == 1 and world.rank == CULPRIT
        return (SlowToClose if is_slow else map)(int, range(MOMENT))


for epoch in range(3):  # noqa: B007
    for _ in stallwatch.track(Batches()):
        world.allreduce("gradients")
world.finish()
