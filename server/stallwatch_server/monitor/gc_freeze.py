"""Keeps Python's cycle collector out of the way while a large job's nodes all report at once."""

import gc
import math

_RESPITE_S, _RESPITE_EVERY_S = 60.0, 600.0


class Respite:
    """Reports hold no cycles, yet looking for some in them takes a sixth of such a burst."""

    def __init__(self) -> None:
        self._began_at = -math.inf

    def grant(self, now: float) -> None:
        """Move all objects to the oldest generation, unexamined, which takes no time.

        That also puts off the collection of real garbage, so a respite is short and rare.
        """
        if now - self._began_at > _RESPITE_EVERY_S:
            self._began_at = now
        if now - self._began_at < _RESPITE_S:
            gc.freeze()
            gc.unfreeze()
