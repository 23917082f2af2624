"""One rank keeps the others waiting: idle for good, or at work for a while."""

import hashlib
import os
import sys
import threading
import time

import anyframework
from anyframework import CULPRIT, MOMENT, OUT, PAUSE

reason = sys.argv[1]
world = anyframework.init()
lock = threading.Lock()
lock.acquire()


def write_checkpoint():
    until = time.monotonic() + PAUSE
    with open(os.path.join(OUT, "weights"), "wb") as file:
        while time.monotonic() < until:
            file.seek(0)
            file.write(hashlib.pbkdf2_hmac("sha256", b"", b"", 20_000))  # <- work


for step in range(MOMENT + 5):
    if step == MOMENT and (world.rank == CULPRIT or reason == "all_lock"):
        if reason == "work":
            write_checkpoint()
        else:
            lock.acquire()  # <- lock
    world.allreduce("gradients")
world.finish()
