"""Keeps a rank's steps in windows of a few seconds, to tell what lasts from what passes."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from statistics import median_low
from typing import NamedTuple

from stallwatch_agent.records.meters import Totals, count
from stallwatch_agent.wire.data import Figure, Load, Span, Timing

_WINDOW_NS = 3.5e9
_LEAST_STEPS = 3
_RECENT_WINDOWS = 4
_LONG_WINDOWS = 48
_MOST_SAMPLES = 256
_LARGEST = 1e12
_PAUSE_FACTOR = 3
_SHORTEST_PAUSE_NS = 0.6e9


class Window(NamedTuple):
    made: Totals
    compute_s: float
    """Of a typical step. A mean would hold the checkpoints that one rank writes."""
    calls: frozenset[int]
    """The cells of those that were made in it."""


def _rounded(value: float) -> float:
    return float(f"{min(max(value, 0), _LARGEST):.4g}")


class Trend:
    def __init__(self) -> None:
        self._windows: deque[Window] = deque(maxlen=_LONG_WINDOWS)
        self._start: Totals | None = None
        self._calls_at_start: dict[int, int] = {}
        self._computes: deque[float] = deque(maxlen=_MOST_SAMPLES)

    def add(self, totals: Totals, calls: Callable[[], dict[int, int]]) -> None:
        start = self._start
        if start is None or totals.batches < start.batches:
            if totals.batches >= 2:  # The first step is unlike the rest.
                self._start, self._calls_at_start = totals, calls()
            return
        self._computes.append(totals.last_compute_ns / 1e9)
        made = Totals(*(now - then for now, then in zip(totals, start, strict=True)))
        if made.at_ns >= _WINDOW_NS and made.batches >= _LEAST_STEPS:
            counts, before = calls(), self._calls_at_start
            active = frozenset(cell for cell in counts if counts[cell] > before.get(cell, 0))
            self._windows.append(Window(made, median_low(self._computes), active))
            self._start, self._calls_at_start = totals, counts
            self._computes.clear()

    def is_ready(self) -> bool:
        return len(self._windows) >= _RECENT_WINDOWS

    def _recent(self) -> list[Window]:
        return list(self._windows)[-_RECENT_WINDOWS:]

    def regular_calls(self) -> frozenset[int]:
        """Return the cells of the calls that were made in every recent window."""
        return frozenset.intersection(*(window.calls for window in self._recent()))

    def span(self, where: str, role: int, groups: tuple[tuple[str, int], ...]) -> Span:
        recent, long = _sum(self._recent()), _sum(self._windows)
        return Span(
            where=where,
            role=role,
            groups=groups,
            steps=count(recent.batches),
            seconds=_rounded(recent.at_ns / 1e9),
            long_steps=count(long.batches),
            long_seconds=_rounded(long.at_ns / 1e9),
        )

    def load(self, span: Span) -> Load | None:
        samples, elements = self._amount("samples"), self._amount("elements")
        return Load(span=span, samples=samples, elements=elements) if samples or elements else None

    def _amount(self, name: str) -> Figure | None:
        means = [getattr(window.made, name) / window.made.batches for window in self._recent()]
        if not any(means):
            return None
        mean, deviation = _moments(_sum(self._recent()), name)
        long_mean, long_deviation = _moments(_sum(self._windows), name)
        values = min(means), mean, max(means), long_mean, deviation, long_deviation
        return Figure(*map(_rounded, values))

    def timing(self, span: Span, has_input: bool, coarse: bool) -> Timing:
        inputs = [window.made.input_ns / window.made.batches / 1e9 for window in self._windows]
        works = [wait + each.compute_s for wait, each in zip(inputs, self._windows, strict=True)]
        recent = works[-_RECENT_WINDOWS:]
        steps_s = [window.made.at_ns / window.made.batches / 1e9 for window in self._recent()]
        values = min(recent), median_low(recent), max(recent), median_low(works)
        return Timing(
            span=span,
            step_s=_rounded(median_low(steps_s)),
            work_s=Figure(*map(_rounded, values)),
            input_s=_rounded(median_low(inputs[-_RECENT_WINDOWS:])) if has_input else None,
            coarse=coarse,
        )


def _sum(windows: Sequence[Window]) -> Totals:
    return Totals(*map(sum, zip(*(window.made for window in windows), strict=True)))


def _moments(made: Totals, name: str) -> tuple[float, float]:
    mean = getattr(made, name) / made.batches
    return mean, math.sqrt(max(getattr(made, f"{name}_squared") / made.batches - mean * mean, 0))


class SiteClock:
    """Totals for a job whose only steps are a repeated collective, from samples of its counters."""

    def __init__(self) -> None:
        self.totals = Totals()
        self._last: tuple[int, int, float] | None = None
        self._first_ns = 0.0

    def add(self, steps: int, waited_ns: int, now_ns: float) -> bool:
        """Add a sample, and say whether the totals have changed."""
        if self._last is None:
            self._last, self._first_ns = (steps, waited_ns, now_ns), now_ns
            return False
        steps_before, waited_before, then_ns = self._last
        if steps <= steps_before:
            return False
        self._last = steps, waited_ns, now_ns
        totals, elapsed_ns = self.totals, now_ns - then_ns
        usual_ns = (now_ns - self._first_ns) / (totals.batches + steps - steps_before)
        if totals.batches and elapsed_ns > max(_PAUSE_FACTOR * usual_ns, _SHORTEST_PAUSE_NS):
            return False  # A checkpoint, say.
        compute_ns = max(elapsed_ns - (waited_ns - waited_before), 0)
        self.totals = Totals(
            batches=totals.batches + steps - steps_before,
            compute_ns=totals.compute_ns + compute_ns,
            last_compute_ns=compute_ns / (steps - steps_before),
            at_ns=totals.at_ns + elapsed_ns,
        )
        return True
