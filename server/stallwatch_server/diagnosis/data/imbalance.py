"""Ranks that keep getting more samples, tokens or elements than the others."""

import math
from statistics import median_low
from typing import NamedTuple

from stallwatch_agent.wire.data import Figure, Span
from stallwatch_server.diagnosis.data.peers import Member, are_close, others, teams_of
from stallwatch_server.diagnosis.data.stragglers import measured_cost
from stallwatch_server.diagnosis.model import Evidence, Finding, Options
from stallwatch_server.text.words import agree, name_ranks, sentence

_STANDARD_ERRORS = 5.0
"""High, since the test is made anew every few seconds for as long as a job runs."""
_LINES_LISTED = 4
_ADVICE = {
    "samples": "give every rank the same batch size and an equal share of the data.",
    "elements": "deal the samples out by size, not by number: shuffle before sharding, or sort by "
    "length and deal them round the ranks.",
}


class _Share(NamedTuple):
    member: Member
    span: Span
    figure: Figure


def find_imbalance(members: list[Member], world_size: int, options: Options) -> Finding | None:
    loads = [data.load for _, data in members if data.load]
    samples = [load.samples for load in loads if load.samples]
    elements = [load.elements for load in loads if load.elements]
    if are_close(samples, 1) and are_close(elements, 1):
        return None
    for team in teams_of(members, world_size, lambda data: data.load):
        if any(member.data.splits_model for member in team) and _is_world(team, world_size):
            # Stages of a pipeline read different parts of a sample, but equally many of them.
            names = ["samples"]
        else:
            names = ["samples", "elements"]
        found = {name: _heavy(_shares(team, name), options.imbalance) for name in names}
        # Many short sequences may rightly stand against few long ones.
        if found["samples"] and _is_level_in_elements(team, options.imbalance):
            continue
        by_samples, by_elements = found["samples"], found.get("elements", [])
        if by_samples and (not by_elements or _numbers(by_samples) == _numbers(by_elements)):
            return _finding(team, "samples", by_samples)
        if by_elements:
            return _finding(team, "elements", by_elements)
    return None


def _numbers(shares: list[_Share]) -> tuple[int, ...]:
    return tuple(sorted(share.member.rank.number for share in shares))


def _is_world(team: list[Member], world_size: int) -> bool:
    load = team[0].data.load
    return load is not None and all(size == world_size for _, size in load.span.groups)


def _shares(team: list[Member], name: str) -> list[_Share]:
    return [
        _Share(member, load.span, figure)
        for member in team
        if (load := member.data.load) and (figure := getattr(load, name))
    ]


def _is_level_in_elements(team: list[Member], tolerance: float) -> bool:
    means = [share.figure.mean for share in _shares(team, "elements")]
    return len(means) == len(team) and max(means) <= median_low(means) * (1 + tolerance)


def _heavy(shares: list[_Share], tolerance: float) -> list[_Share]:
    if len(shares) < 2:
        return []
    # Nodes report at different moments, so a batch size that grows on all must not pass for it.
    ceiling = median_low([share.figure.high for share in shares])
    candidates = [share for share in shares if share.figure.low > ceiling]
    if not candidates:
        return []
    usual = Figure(*map(median_low, zip(*(_values(each.figure) for each in shares), strict=True)))
    usual_seen_at = median_low([share.member.rank.node.seen_at for share in shares])
    bar = _STANDARD_ERRORS + math.log10(len(shares))

    def is_clear(mean: float, base: float, deviations: tuple[float, float], steps: int) -> bool:
        error = math.hypot(max(deviations), deviations[1]) / math.sqrt(steps)
        # To be above the tolerance by luck is not enough either.
        return mean - base > bar * error and mean - 2 * error > base * (1 + tolerance)

    def is_heavy(share: _Share) -> bool:
        figure, span = share.figure, share.span
        overlaps = abs(share.member.rank.node.seen_at - usual_seen_at) < span.seconds
        deviations = figure.deviation, usual.deviation
        if overlaps and is_clear(figure.mean, usual.mean, deviations, span.steps):
            return True
        deviations = figure.long_deviation, usual.long_deviation
        return is_clear(figure.long_mean, usual.long_mean, deviations, span.long_steps)

    return list(filter(is_heavy, candidates))


def _values(figure: Figure) -> tuple[float, ...]:
    means = figure.low, figure.mean, figure.high, figure.long_mean
    return (*means, figure.deviation, figure.long_deviation)


def _amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _finding(team: list[Member], name: str, heavy: list[_Share]) -> Finding:
    usual = median_low([share.figure.mean for share in _shares(team, name)])
    unit = "tokens" if name == "elements" and team[0].data.are_tokens else name
    heavy.sort(key=lambda share: -share.figure.mean)
    suspects = _numbers(heavy)
    rest = others((member.rank for member in team), suspects)
    most, where = heavy[0].figure.mean, heavy[0].span.where
    excess = f"{most / usual - 1:.0%} more" if usual else "far more"
    cost = measured_cost(team, suspects)
    if cost is None:
        waste = f"If time goes with size, waiting wastes {1 - usual / most:.0%} of the job's time."
    else:
        waste = f"Waiting for {agree(suspects, 'it', 'them')} wastes {cost:.0%} of the job's time."
    evidence = [
        Evidence((share.member.rank.number,), f"{_amount(share.figure.mean)} {unit} a step", where)
        for share in heavy[:_LINES_LISTED]
    ]
    return Finding(
        kind="imbalanced_shards",
        severity="page",
        certainty="likely",
        ranks=suspects,
        waiting=rest,
        summary=(
            f"{sentence(name_ranks(suspects))} {agree(suspects, 'gets', 'get up to')} {excess} "
            f"{unit} than the median rank, step after step. {waste}"
        ),
        advice=_ADVICE[name],
        evidence=(*evidence, Evidence(rest, f"{_amount(usual)} {unit} a step (median)", where)),
        topic="imbalanced_shards",
    )
