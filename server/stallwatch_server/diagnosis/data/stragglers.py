"""Ranks that keep arriving late at collectives: with more data, slow input or a slow machine."""

from collections.abc import Collection
from statistics import median_low
from typing import Literal, NamedTuple

from stallwatch_agent.wire.data import Timing
from stallwatch_server.diagnosis.data.peers import Member, are_close, others, teams_of
from stallwatch_server.diagnosis.model import Evidence, Finding, Options
from stallwatch_server.text.words import agree, name_ranks, sentence

_SLOWER_BY = 1.2
_LEAST_COST = 0.05
_LEAST_MEASURED_COST = 0.02
_PAGES_AFTER_S = 24.0
_LINES_LISTED = 4

Cause = Literal["more data", "slow input", "slow machine", "unknown"]
_EXPLANATIONS: dict[Cause, tuple[str, str]] = {
    "more data": (
        "The cause is more data: the time for each element is as elsewhere.",
        "deal the samples out by size, not by number.",
    ),
    "slow input": (
        "The cause is slow input: the extra time is spent waiting for batches.",
        "look at that rank's storage and its shard's files, or give its loader more workers.",
    ),
    "slow machine": (
        "The cause is a slow machine: the same amount of data takes longer.",
        "look for other load, throttling or wrong CPU binding on its host, or move off that host.",
    ),
    "unknown": (
        "Its data is not seen, so the cause may be a slow machine, slow input or more data.",
        "look for other load on its host. To tell the causes apart, wrap the batches in "
        "stallwatch.track().",
    ),
}


class _Runner(NamedTuple):
    member: Member
    timing: Timing


def _runners(team: list[Member]) -> list[_Runner]:
    return [_Runner(member, member.data.timing) for member in team if member.data.timing]


def measured_cost(team: list[Member], suspects: Collection[int]) -> float | None:
    """The share of the job's time by which the suspects arrive later, where that shows."""
    runners, late = _runners(team), set(suspects)
    timings = [each.timing for each in runners if each.member.rank.number in late]
    if not timings:
        return None
    usual_s = median_low([each.timing.work_s.mean for each in runners])
    cost = max(_cost(timing.work_s.mean, usual_s, timing) for timing in timings)
    return cost if cost >= _LEAST_MEASURED_COST else None


def _cost(work_s: float, usual_s: float, timing: Timing) -> float:
    return (work_s - usual_s) / max(timing.step_s, work_s, 1e-9)


def find_stragglers(
    members: list[Member], world_size: int, options: Options, imbalance: Finding | None
) -> Finding | None:
    if are_close([data.timing.work_s for _, data in members if data.timing], _SLOWER_BY):
        return None
    explained = set(imbalance.ranks if imbalance else ())
    findings = []
    for team in teams_of(members, world_size, lambda data: data.timing):
        runners = _runners(team)
        ceiling_s = median_low([each.timing.work_s.high for each in runners])
        slow = [
            each
            for each in runners
            if each.timing.work_s.low > _SLOWER_BY * ceiling_s
            and _cost(each.timing.work_s.low, ceiling_s, each.timing) >= _LEAST_COST
            and each.member.rank.number not in explained
        ]
        if slow:
            slow.sort(key=lambda each: -each.timing.work_s.mean)
            findings.append(_finding(runners, slow, world_size, options))
    return min(findings, key=lambda finding: finding.severity != "page", default=None)


def _size(runner: _Runner) -> float | None:
    load = runner.member.data.load
    figure = load and (load.elements or load.samples)
    return figure.mean if figure else None


def _cause(slowest: _Runner, runners: list[_Runner], usual_s: float) -> Cause:
    work_s, input_s = slowest.timing.work_s.mean, slowest.timing.input_s or 0
    usual_input_s = median_low([each.timing.input_s or 0 for each in runners])
    size, usual_size = _size(slowest), median_low([_size(each) or 0 for each in runners])
    if size and usual_size and (size / usual_size - 1) * usual_s >= (work_s - usual_s) / 2:
        return "more data"
    if input_s - usual_input_s >= (work_s - usual_s) / 2:
        return "slow input"
    return "slow machine" if size or slowest.timing.input_s is not None else "unknown"


def _is_excused(slow: list[_Runner], world_size: int) -> bool:
    """Whether these ranks may have more to do by design."""
    member, timing = slow[0]
    spans_stages = all(size == world_size for _, size in timing.span.groups)
    if member.data.splits_model and spans_stages:
        return True
    return timing.coarse and [each.member.rank.number for each in slow] == [0]


def _milliseconds(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 2 else f"{seconds * 1000:.{int(seconds < 0.01)}f} ms"


def _describe(work_s: float, input_s: float | None) -> str:
    waits = "" if input_s is None else f", {_milliseconds(input_s)} of it waiting for data"
    return f"{_milliseconds(work_s)} a step{waits}"


def _finding(
    runners: list[_Runner], slow: list[_Runner], world_size: int, options: Options
) -> Finding:
    timing = slow[0].timing
    usual_s = median_low([each.timing.work_s.mean for each in runners])
    long_usual_s = median_low([each.timing.work_s.long_mean for each in runners])
    cost = _cost(timing.work_s.mean, usual_s, timing)
    lasting_cost = min(cost, _cost(timing.work_s.long_mean, long_usual_s, timing))
    is_page = lasting_cost > options.straggler_cost and timing.span.long_seconds >= _PAGES_AFTER_S
    explanation, advice = _EXPLANATIONS[_cause(slow[0], runners, usual_s)]
    suspects = tuple(sorted(each.member.rank.number for each in slow))
    rest = others((each.member.rank for each in runners), suspects)
    where = timing.span.where or None
    evidence = [
        Evidence((member.rank.number,), _describe(each.work_s.mean, each.input_s), where)
        for member, each in slow[:_LINES_LISTED]
    ]
    inputs = [each.timing.input_s for each in runners if each.timing.input_s is not None]
    usual = _describe(usual_s, median_low(inputs) if inputs else None)
    return Finding(
        kind="straggler",
        severity="page" if is_page and not _is_excused(slow, world_size) else "notice",
        certainty="likely",
        ranks=suspects,
        waiting=rest,
        summary=(
            f"{sentence(name_ranks(suspects))} {agree(suspects, 'reaches', 'reach')} each step's "
            f"collectives {_milliseconds(timing.work_s.mean - usual_s)} after the others, which "
            f"wastes {cost:.0%} of the job's time. {explanation}"
        ),
        advice=advice,
        evidence=(*evidence, Evidence(rest, f"{usual} (median)", where)),
        topic="straggler",
    )
