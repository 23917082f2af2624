"""Keeps Python's cycle collector out of the way while a large job's nodes all report at once."""

import gc
import math

_LASTS_S, _AT_MOST_EVERY_S = 60.0, 600.0


class GcFreeze:
    began_at = -math.inf

    def skip_young_objects(self, now: float) -> None:
        """Move all objects to the oldest generation, unexamined. Reports hold no cycles.

        That also puts off the collection of real garbage, so a freeze is short and rare.
        """
        if now - self.began_at > _AT_MOST_EVERY_S:
            self.began_at = now
        if now - self.began_at < _LASTS_S:
            gc.freeze()
            gc.unfreeze()
