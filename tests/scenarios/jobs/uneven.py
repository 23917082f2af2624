"""One rank has another number of batches. The argument says what follows the loop."""

import functools
import sys

import anyframework
from anyframework import CULPRIT, MOMENT

after, extra = sys.argv[1], int(sys.argv[2])
world = anyframework.init()
batches = MOMENT + 2 + (extra if world.rank == CULPRIT else 0)


def train_step():
    world.allreduce("gradients")  # <- gradients


end_of_epoch = {
    "metric": functools.partial(world.allreduce, "loss", length=1),
    "barrier": world.barrier,
}.get(after, tuple)

for _epoch in range(1 if after == "exit" else 3):
    for _batch in range(batches):
        train_step()
    end_of_epoch()
world.finish()
