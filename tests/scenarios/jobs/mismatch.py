"""At one step, some ranks do what the others don't. The argument says what."""

import sys

import anyframework
from anyframework import CULPRIT, MOMENT

fault = sys.argv[1]
world = anyframework.init()
half = world.halves() if fault == "group" else None

for step in range(MOMENT + 20):
    odd = step == MOMENT and world.rank == CULPRIT
    if odd and fault == "order":
        world.barrier()
        world.allreduce("gradients")
        continue
    name = "weights" if odd and fault == "name" else "gradients"
    world.allreduce(name, group=half if odd else None)  # <- gradients
    if odd and fault == "extra":
        world.broadcast("log", root=(CULPRIT + 1) % world.size)  # <- extra
    if fault == "root":
        world.broadcast("seed", root=(CULPRIT or 1) if odd else 0)  # <- root
    if fault == "shape" and step == MOMENT:
        world.allreduce("statistics", length=50_000 if odd else 4)  # <- shape
    if fault == "own_clock" and (odd or step % 2 == MOMENT % 2 ^ 1):
        world.barrier()  # <- checkpoint
    if fault == "order" or (fault == "majority" and (odd or step != MOMENT)):
        world.barrier()
world.barrier()
if fault == "at_the_end" and world.rank == CULPRIT:
    world.allreduce("results")  # <- results
world.finish()
