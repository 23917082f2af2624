"""Finds in a job's timeline the point since which its steps have been slower."""

from statistics import median

from stallwatch_server.diagnosis.model import Slowdown
from stallwatch_server.diagnosis.policy.durations import SLOWED_BY, SLOWED_FOR_S
from stallwatch_server.document.model import Period, TrainingSeconds

_PERIODS_ON_A_SIDE = 4
_STEPS_ON_A_SIDE = 20
_SLOW_SHARE = 0.8
_PARTS = tuple(TrainingSeconds.model_fields)


def _step_s(period: Period, parts: tuple[str, ...] = _PARTS) -> float:
    return float(sum(getattr(period, part) for part in parts) / period.steps)


def find_slowdown(timeline: list[Period]) -> Slowdown | None:
    periods = [each for each in timeline if each.steps and each.stage == timeline[-1].stage]
    lengths = list(map(_step_s, periods))
    if len(periods) < 2 * _PERIODS_ON_A_SIDE:
        return None
    # The steps' lengths differ most between the two sides of this point.
    mean_s, running, excess = sum(lengths) / len(lengths), 0.0, []
    for length_s in lengths:
        excess.append(running)
        running += length_s - mean_s
    at = excess.index(min(excess))
    before, after = periods[:at], periods[at:]
    for side in before, after:
        if len(side) < _PERIODS_ON_A_SIDE or sum(each.steps for each in side) < _STEPS_ON_A_SIDE:
            return None
    usual_s, lasted_s = median(lengths[:at]), sum(each.seconds for each in after)
    is_slow = [length_s > SLOWED_BY * usual_s for length_s in lengths[at:]]
    goes_on = any(is_slow[-2:]) and sum(is_slow) >= _SLOW_SHARE * len(is_slow)
    if not goes_on or lasted_s < SLOWED_FOR_S:
        return None
    parts = {
        part: (
            median(_step_s(p, (part,)) for p in before),
            median(_step_s(p, (part,)) for p in after),
        )
        for part in _PARTS
    }
    step = sum(each.steps for each in before if each.attempt == after[0].attempt)
    return Slowdown(f"{after[0].at:%Y-%m-%d %H:%M} UTC", step, lasted_s, parts)
