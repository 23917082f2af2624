"""Says that it has finished, and never exits. Arguments: what outlives it, and its status."""

import atexit
import ctypes
import multiprocessing
import queue
import sys
import threading

import anyframework
from anyframework import CULPRIT, FRAMEWORK, MOMENT

holder, status = sys.argv[1], int(sys.argv[2])


def feed():
    queue.Queue().get()  # <- holder


def outlive():
    if holder == "thread":
        threading.Thread(target=feed, name="feeder").start()
    elif holder == "child":
        multiprocessing.get_context("fork").Process(target=feed).start()
    elif holder == "atexit":
        atexit.register(feed)
    else:
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc.pause, None, None)  # How C++ registers a static's destructor.


world = None if FRAMEWORK == "python" else anyframework.init()
if world is None or world.rank == CULPRIT:
    outlive()
if world:
    for _ in range(MOMENT):
        world.allreduce("gradients")
    world.finish()
print("FINISHED optimization")
sys.exit(status)
