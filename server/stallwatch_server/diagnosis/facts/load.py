"""Finds the ranks that keep getting more samples, tokens or elements than their peers."""

import math
from statistics import median_low
from typing import NamedTuple

from stallwatch_agent.wire.data import Figure, Span, Timing
from stallwatch_server.diagnosis.facts.peers import Peers, RankData, are_close, teams_of

_STANDARD_ERRORS = 5.0
"""High, since the test is made anew every few seconds for as long as a job runs."""


class Share(NamedTuple):
    member: RankData
    span: Span
    figure: Figure


class Overload(NamedTuple):
    team: list[RankData]
    measure: str
    """``samples`` or ``elements``."""
    heavy: list[Share]


def find_overload(peers: Peers, tolerance: float) -> Overload | None:
    members, world_size = peers.members, peers.job.world_size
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
        found = {name: _heavy(shares_of(team, name), tolerance) for name in names}
        # Many short sequences may rightly stand against few long ones.
        if found["samples"] and _is_level_in_elements(team, tolerance):
            continue
        by_samples, by_elements = found["samples"], found.get("elements", [])
        if by_samples and (
            not by_elements or numbers_with(by_samples) == numbers_with(by_elements)
        ):
            return Overload(team, "samples", by_samples)
        if by_elements:
            return Overload(team, "elements", by_elements)
    return None


def numbers_with(shares: list[Share]) -> tuple[int, ...]:
    return tuple(sorted(share.member.rank.number for share in shares))


def _is_world(team: list[RankData], world_size: int) -> bool:
    load = team[0].data.load
    return load is not None and all(size == world_size for _, size in load.span.groups)


def shares_of(team: list[RankData], name: str) -> list[Share]:
    return [
        Share(member, load.span, figure)
        for member in team
        if (load := member.data.load) and (figure := getattr(load, name))
    ]


def _is_level_in_elements(team: list[RankData], tolerance: float) -> bool:
    means = [share.figure.mean for share in shares_of(team, "elements")]
    return len(means) == len(team) and max(means) <= median_low(means) * (1 + tolerance)


def _heavy(shares: list[Share], tolerance: float) -> list[Share]:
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

    def is_heavy(share: Share) -> bool:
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


def share_of_time(work_s: float, usual_s: float, timing: Timing) -> float:
    """Return the share of the job's time by which a rank arrives later than is usual."""
    return (work_s - usual_s) / max(timing.step_s, work_s, 1e-9)
