"""How long a rank's steps usually take."""

from collections import deque
from collections.abc import Sequence
from statistics import median_low

_WINDOW_S = 1.0
_WINDOWS_KEPT = 15
_ALIKE_FACTOR = 1.6
CRAWL_FACTOR = 5


def _typical_s(windows: Sequence[tuple[float, int]]) -> float:
    """Average the steps of the windows that are like the median, given as seconds and steps.

    A step is noticed up to one reading late, which biases the median and cancels in a sum.
    """
    middle = median_low(seconds / steps for seconds, steps in windows)
    alike = [(s, n) for s, n in windows if 1 / _ALIKE_FACTOR < s / n / middle < _ALIKE_FACTOR]
    return sum(seconds for seconds, _ in alike) / sum(steps for _, steps in alike)


class Pace:
    def __init__(self) -> None:
        self.usual_s: float | None = None
        self.current_s: float | None = None
        """Of its last quarter of a minute, or of as many slow steps, without the pauses."""
        self.recent_s: float | None = None
        self.early_s: float | None = None
        """Of its quickest early steps: a first epoch may be over before it has a usual pace."""
        self._steps = 0
        self._earliest: list[tuple[float, int]] = []
        self._latest: deque[tuple[float, int]] = deque(maxlen=_WINDOWS_KEPT)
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
        if made > 0 and now - since >= _WINDOW_S:  # A window begins and ends with a step.
            self._mark = now, steps
            self.recent_s = (now - since) / (steps - before)
            self._latest.append((now - since, steps - before))
            self._note_early(self.recent_s)
            if len(self._earliest) < _WINDOWS_KEPT:
                self._earliest.append(self._latest[-1])
            self.current_s = _typical_s(self._latest)
            # The earliest are remembered, or a slow decline would become the usual.
            self.usual_s = min(_typical_s(self._earliest), self.current_s)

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


class WaitShare:
    """How much of its training a rank has spent waiting, without start-up and shutdown."""

    def __init__(self) -> None:
        self.value: float | None = None
        self._first: tuple[float, int] | None = None

    def note_step(self, now: float, waited_ns: int) -> None:
        since, before_ns = self._first = self._first or (now, waited_ns)
        if now - since >= _WINDOW_S:
            self.value = round(min(max((waited_ns - before_ns) / 1e9 / (now - since), 0), 1), 2)
