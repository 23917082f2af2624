"""The wall clock. It can jump, so it dates things and never times them."""

import time
from collections import deque
from datetime import UTC, datetime

_BELIEVED_AFTER_S = 86400.0


def utc_now() -> datetime:
    return datetime.fromtimestamp(time.time(), UTC)


class RetentionClock:
    """Reads the wall clock, but believes a jump forwards only once it has lasted for a day."""

    def __init__(self) -> None:
        self._offsets: deque[tuple[float, float]] = deque()
        """When each was read. They rise, so the first is the lowest of the last day."""
        self.now()

    def now(self) -> datetime:
        moment, offsets = time.monotonic(), self._offsets
        offset = time.time() - moment
        while offsets and offsets[-1][1] >= offset:
            offsets.pop()
        offsets.append((moment, offset))
        while moment - offsets[0][0] > _BELIEVED_AFTER_S:
            offsets.popleft()
        return datetime.fromtimestamp(moment + offsets[0][1], UTC)
