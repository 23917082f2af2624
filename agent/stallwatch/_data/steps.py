"""Counts steps, from ``stallwatch.step`` and from optimizers."""

from __future__ import annotations

import os
import sys
from time import monotonic_ns

from stallwatch import _waits
from stallwatch._attached import Attached
from stallwatch._data.meter import Meter
from stallwatch._guard import Hook, note
from stallwatch._layout import EXPLICIT_STEPS, OPTIMIZER_STEPS, TRAINING_SLOT
from stallwatch._record import record
from stallwatch._sites import site_of
from stallwatch._types import Any

HOOK = Hook("steps", "steps")

_LARGEST_AMOUNT = 2**48
_meters: dict[str, Meter] = {}
_optimizer_steps = Attached()


def _amount(value: Any, name: str) -> float:
    if value is None:
        return 0
    if type(value) is not int:
        if not getattr(value, "is_cpu", True):
            note(f"stallwatch.step: {name} is on a device, and reading it would wait. Pass an int")
            return 0
        try:
            value = -1 if isinstance(value, (str, bytes)) else int(value)
        except Exception:
            value = -1
    if 0 <= value <= _LARGEST_AMOUNT:
        return value  # type: ignore[no-any-return]
    note(f"stallwatch.step: {name} must be one number, 0 or more")
    return 0


def _tick(source: str, count: int, samples: float, tokens: float) -> None:
    meter = _meters.get(source)
    if meter is None:
        meter = _meters[source] = Meter(source, site_of(sys._getframe()))
        meter.sync_patterns.start_counting()
    if slot := _waits.current.slot:
        record.words[TRAINING_SLOT] = slot
    now = monotonic_ns()
    meter.end(now, 1, int(meter.count) + 1)
    meter.begin(now, count, samples, tokens, 0)


def _step(samples: Any, tokens: Any) -> None:
    record.words[EXPLICIT_STEPS] += 1
    _tick("step", 1, _amount(samples, "samples"), _amount(tokens, "tokens"))


def count_step(samples: int | None, tokens: int | None) -> None:
    HOOK.attempt(_step, samples, tokens)


def optimizer_stepped(optimizer: Any) -> None:
    """Count an optimizer's step. A job with several, such as a GAN, has those of its busiest."""
    total = record.words[OPTIMIZER_STEPS]
    if id(optimizer) not in _optimizer_steps:
        # A newcomer's first step is most likely part of the step that another has just counted.
        _optimizer_steps.put(optimizer, max(total - 1, 0) if _optimizer_steps else total)
    own = _optimizer_steps[id(optimizer)] = _optimizer_steps[id(optimizer)] + 1
    if own > total:
        record.words[OPTIMIZER_STEPS] = own
        HOOK.attempt(_tick, "optimizer", own - total, 0, 0)


def _forget() -> None:
    _meters.clear()
    _optimizer_steps.clear()


os.register_at_fork(after_in_child=_forget)
