"""Ranks pass a message round a ring, until at one step they all receive first."""

import anyframework
from anyframework import MOMENT

world = anyframework.init()
left, right = (world.rank - 1) % world.size, (world.rank + 1) % world.size

for step in range(MOMENT + 5):
    leads = world.rank == 0 and step != MOMENT
    if leads:
        world.send(right)
    world.receive(left)  # <- receive
    if not leads:
        world.send(right)
world.finish()
