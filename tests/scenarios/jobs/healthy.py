"""Jobs that look odd and are fine. The argument says in which way."""

import hashlib
import os
import sys
import time

import anyframework
from anyframework import CULPRIT, OUT, PAUSE

way = sys.argv[1]
world = anyframework.init()


def compute(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        hashlib.pbkdf2_hmac("sha256", b"", b"", 2_000)


if way == "other_lines":
    for step in range(6):
        if world.rank == CULPRIT:
            compute(PAUSE / 2 if step == 3 else 0)
            world.allreduce("gradients")
        else:
            world.allreduce("gradients")
elif way == "groups":
    half = world.halves()
    for _ in range(5 if world.rank % 2 else 100):
        compute(PAUSE / 100)
        world.allreduce(f"gradients{world.rank % 2}", group=half)
elif way == "pipeline":
    for step in range(4):
        if world.rank > 0:
            world.receive(world.rank - 1)
        compute(PAUSE if step == 2 and world.rank == CULPRIT else 0)
        if world.rank < world.size - 1:
            world.send(world.rank + 1)
elif way == "long_steps":
    for _ in range(2):
        compute(PAUSE)
        world.allreduce("gradients")
elif way == "steady":
    print("training", flush=True)
    while "held" in sys.argv and not os.path.exists(os.path.join(OUT, "begin")):
        compute(0.05)
    for _ in range(int(PAUSE * 20)):
        time.sleep(0.05)
        world.allreduce("gradients")
world.barrier()
world.finish()
