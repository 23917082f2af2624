"""How long a rank's steps usually take."""

from collections import deque
from statistics import median

_WINDOW_S = 1.0
_WINDOWS_KEPT = 15
_CRAWL_FACTOR = 5


class Pace:
    def __init__(self) -> None:
        self.usual_s: float | None = None
        self.recent_s: float | None = None
        self._earliest: list[float] = []
        self._latest: deque[float] = deque(maxlen=_WINDOWS_KEPT)
        self._mark: tuple[float, int] | None = None

    def update(self, steps: int, now: float) -> None:
        if self._mark is None or steps < self._mark[1]:
            self._mark = (now, steps) if steps else None
            return
        since, before = self._mark
        if steps > before and now - since >= _WINDOW_S:
            self._mark = now, steps
            self.recent_s = (now - since) / (steps - before)
            self._latest.append(self.recent_s)
            if len(self._earliest) < _WINDOWS_KEPT:
                self._earliest.append(self.recent_s)
            # The earliest are remembered, or a slow decline would become the usual.
            self.usual_s = min(median(self._earliest), median(self._latest))

    def interrupt(self) -> None:
        """The time since the last step says nothing about the job."""
        self._mark = None

    def is_crawling(self) -> bool:
        usual, recent = self.usual_s, self.recent_s
        return usual is not None and recent is not None and recent > _CRAWL_FACTOR * usual
