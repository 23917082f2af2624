"""Ranks that keep arriving late at collectives: with more data, slow input or a slow machine."""

from collections.abc import Iterator
from statistics import median_low
from typing import Literal, NamedTuple

from stallwatch_agent.wire.data import Timing
from stallwatch_agent.wire.hardware import Gpu
from stallwatch_server.diagnosis.facts.gpus import gpus_of, name_gpu, ranks_on
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.facts.load import numbers_with, share_of_time
from stallwatch_server.diagnosis.facts.peers import Peers, RankData, are_close, others, teams_of
from stallwatch_server.diagnosis.hypothesis import Hypothesis
from stallwatch_server.diagnosis.kinds import Rule
from stallwatch_server.diagnosis.model import Evidence, FaultIn, Rank, numbers_of
from stallwatch_server.diagnosis.policy.durations import COSTLY_FOR_S
from stallwatch_server.text.words import agree, name_ranks, sentence

RULE = Rule("a straggler", may_be_the_machine=True)

_SLOWER_BY = 1.2
_LEAST_COST = 0.05
_LINES_LISTED = 4
_THROTTLED_SHARE = 0.8
"""Of the last half minute, which makes it as long as a straggler must have lasted."""
_BY_HEAT, _BY_POWER = 0x20 | 0x40, 0x80
_COOL = "an operator should look at that node's cooling and power. Until then, move off it."

_Reason = Literal["more data", "slow input", "slow machine", "unknown"]
_EXPLANATIONS: dict[_Reason, tuple[str, str]] = {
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


class _TimedRank(NamedTuple):
    member: RankData
    timing: Timing


def _timed(team: list[RankData]) -> list[_TimedRank]:
    return [_TimedRank(member, member.data.timing) for member in team if member.data.timing]


@RULE.explains(Peers)
def _arrives_late(peers: Peers, facts: Facts) -> Iterator[Hypothesis]:
    members, world_size = peers.members, facts.job.world_size
    if are_close([data.timing.work_s for _, data in members if data.timing], _SLOWER_BY):
        return
    explained = set(numbers_with(facts.overload.heavy if facts.overload else []))
    for team in teams_of(members, world_size, lambda data: data.timing):
        timed = _timed(team)
        if not all(_times_its_waits(each.member) for each in timed):
            continue
        ceiling_s = median_low([each.timing.work_s.high for each in timed])
        slow = [
            each
            for each in timed
            if each.timing.work_s.low > _SLOWER_BY * ceiling_s
            and share_of_time(each.timing.work_s.low, ceiling_s, each.timing) >= _LEAST_COST
            and each.member.rank.number not in explained
        ]
        if slow:
            slow.sort(key=lambda each: -each.timing.work_s.mean)
            yield _explain(timed, slow, facts)


def _throttled(facts: Facts) -> list[tuple[str, list[Rank]]]:
    """Say of each GPU whose clocks are held down why they are, and which ranks it runs."""
    gpus = ((node, gpu) for node in facts.job.nodes for gpu in gpus_of(node))
    held = [(node, gpu) for node, gpu in gpus if (gpu.throttled or 0) >= _THROTTLED_SHARE]
    return [
        (f"{name_gpu(gpu, node)} is throttled {_why_throttled(gpu)}", ranks)
        for (node, gpu), ranks in zip(held, ranks_on(facts.job, held), strict=True)
        if ranks
    ]


def _why_throttled(gpu: Gpu) -> str:
    if gpu.throttled_by & _BY_HEAT:
        return f"by heat, at {gpu.celsius} °C" if gpu.celsius else "by heat"
    return "by its power supply" if gpu.throttled_by & _BY_POWER else "by its hardware"


def _throttled_among(suspects: tuple[int, ...], facts: Facts) -> tuple[str, tuple[int, ...]] | None:
    for what, ranks in _throttled(facts):
        if shared := tuple(number for number in numbers_of(ranks) if number in suspects):
            return what, shared
    return None


@RULE.explains(Peers)
def _is_throttled(peers: Peers, facts: Facts) -> Iterator[Hypothesis]:
    """Every host waits alike for a slow GPU, so this goes by how the job's steps have slowed."""
    throttled = _throttled(facts)
    report = throttled[0][1][0].report if throttled else None
    if not (report and report.step_s and report.current_step_s):
        return
    if report.current_step_s >= _SLOWER_BY * report.step_s:
        ranks = numbers_of(rank for _, on_it in throttled for rank in on_it)
        now, before = map(_milliseconds, (report.current_step_s, report.step_s))
        yield Hypothesis(
            ranks=ranks,
            waiting=others(facts.job.ranks.values(), ranks),
            summary=f"{throttled[0][0]}, and the job's steps now take {now} in place of {before}.",
            advice=_COOL,
            evidence=tuple(Evidence(numbers_of(r), what) for what, r in throttled[:_LINES_LISTED]),
            outlook="fatal",
            cost=1 - report.step_s / report.current_step_s,
            lasted_s=COSTLY_FOR_S,
            topic="straggler",
            fault_in="machine",
        )


def _times_its_waits(member: RankData) -> bool:
    """A rank that waits for its GPU in a call that is not timed only seems to be at work."""
    device = member.rank.report.device
    return device is None or device.times_waits


def _may_overlap(slowest: _TimedRank, reason: _Reason, usual_s: float) -> bool:
    """Tell whether its GPU may be busy through the extra time, so that nothing is lost."""
    timing = slowest.timing
    late_s, waits_s = timing.work_s.mean - usual_s, timing.step_s - timing.work_s.mean
    return bool(slowest.member.rank.report.device) and reason != "slow input" and waits_s > late_s


def _size(rank: _TimedRank) -> float | None:
    load = rank.member.data.load
    figure = load and (load.elements or load.samples)
    return figure.mean if figure else None


def _cause(slowest: _TimedRank, timed: list[_TimedRank], usual_s: float) -> _Reason:
    work_s, input_s = slowest.timing.work_s.mean, slowest.timing.input_s or 0
    usual_input_s = median_low([each.timing.input_s or 0 for each in timed])
    size, usual_size = _size(slowest), median_low([_size(each) or 0 for each in timed])
    if size and usual_size and (size / usual_size - 1) * usual_s >= (work_s - usual_s) / 2:
        return "more data"
    if input_s - usual_input_s >= (work_s - usual_s) / 2:
        return "slow input"
    return "slow machine" if size or slowest.timing.input_s is not None else "unknown"


def _is_excused(slow: list[_TimedRank], world_size: int) -> bool:
    """Tell whether these ranks may have more to do by design."""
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


def _explain(timed: list[_TimedRank], slow: list[_TimedRank], facts: Facts) -> Hypothesis:
    timing = slow[0].timing
    usual_s = median_low([each.timing.work_s.mean for each in timed])
    long_usual_s = median_low([each.timing.work_s.long_mean for each in timed])
    cost = share_of_time(timing.work_s.mean, usual_s, timing)
    reason = _cause(slow[0], timed, usual_s)
    explanation, advice = _EXPLANATIONS[reason]
    may_overlap = _may_overlap(slow[0], reason, usual_s)
    suspects = numbers_of(each.member.rank for each in slow)
    rest = others((each.member.rank for each in timed), suspects)
    blamed = suspects
    fault_in: FaultIn | None = "data" if reason == "more data" else None
    if reason in ("slow machine", "unknown") and (throttled := _throttled_among(suspects, facts)):
        what, blamed = throttled
        explanation, advice, fault_in = f"{what}.", _COOL, "machine"
    where = timing.span.where or None
    evidence = [
        Evidence((member.rank.number,), _describe(each.work_s.mean, each.input_s), where)
        for member, each in slow[:_LINES_LISTED]
    ]
    inputs = [each.timing.input_s for each in timed if each.timing.input_s is not None]
    usual = _describe(usual_s, median_low(inputs) if inputs else None)
    return Hypothesis(
        ranks=blamed,
        waiting=rest,
        summary=(
            f"{sentence(name_ranks(suspects))} {agree(suspects, 'reaches', 'reach')} each step's "
            f"collectives {_milliseconds(timing.work_s.mean - usual_s)} after the others, which "
            f"wastes {'up to ' * may_overlap}{cost:.0%} of the job's time. {explanation}"
        ),
        advice=advice,
        evidence=(*evidence, Evidence(rest, f"{usual} (median)", where)),
        outlook="harmless" if may_overlap or _is_excused(slow, facts.job.world_size) else "fatal",
        cost=min(cost, share_of_time(timing.work_s.long_mean, long_usual_s, timing)),
        lasted_s=timing.span.long_seconds,
        topic="straggler",
        fault_in=fault_in,
    )
