"""How long a rank's steps usually take."""

from collections import deque
from statistics import median

_WINDOW_S = 1.0
_WINDOWS_KEPT = 15
CRAWL_FACTOR = 5


class Pace:
    def __init__(self) -> None:
        self.usual_s: float | None = None
        self.recent_s: float | None = None
        self.early_s: float | None = None
        """Of its quickest early steps: a first epoch may be over before it has a usual pace."""
        self._steps = 0
        self._earliest: list[float] = []
        self._latest: deque[float] = deque(maxlen=_WINDOWS_KEPT)
        self._mark: tuple[float, int] | None = None

    def update(self, steps: int, now: float, unread_s: float = 0.0) -> None:
        """Take in the step count. New steps were made within the last ``unread_s``, if known."""
        made, self._steps = steps - self._steps, steps
        if made > 1:
            self._note_early(unread_s / (made - 1))
        if self._mark is None or steps < self._mark[1]:
            self._mark = (now, steps) if steps else None
            return
        since, before = self._mark
        if steps > before and now - since >= _WINDOW_S:
            self._mark = now, steps
            self.recent_s = (now - since) / (steps - before)
            self._latest.append(self.recent_s)
            self._note_early(self.recent_s)
            if len(self._earliest) < _WINDOWS_KEPT:
                self._earliest.append(self.recent_s)
            # The earliest are remembered, or a slow decline would become the usual.
            self.usual_s = min(median(self._earliest), median(self._latest))

    def _note_early(self, step_s: float) -> None:
        if step_s > 0 and len(self._earliest) < _WINDOWS_KEPT:
            self.early_s = min(self.early_s or step_s, step_s)

    def interrupt(self) -> None:
        """Leave the time since the last step out of the pace."""
        self._mark = None

    def is_crawling(self) -> bool:
        usual, recent = self.usual_s, self.recent_s
        return usual is not None and recent is not None and recent > CRAWL_FACTOR * usual

    def slowdown(self) -> float:
        return min(self.recent_s / self.early_s, 1e6) if self.recent_s and self.early_s else 1.0
