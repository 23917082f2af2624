"""Finds nodes that have stopped reporting."""

from collections.abc import Collection
from dataclasses import dataclass

from stallwatch_agent.wire.backoff import LONGEST_BACKOFF_S
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.hypothesis import Situation
from stallwatch_server.diagnosis.model import Evidence, Node, Quiet, numbers_of
from stallwatch_server.diagnosis.policy.durations import UNWITNESSED_STALLS
from stallwatch_server.text.words import format_duration


@dataclass(frozen=True, kw_only=True)
class SilentNodes(Situation):
    """Some nodes no longer report, and the others wait for their ranks."""

    hosts: list[str]


@dataclass(frozen=True, kw_only=True)
class LostContact(SilentNodes):
    """No node that has ranks reports any more."""

    was_deaf: bool
    """The server may have missed the job's last reports."""


def _unheard(ranks: tuple[int, ...], silence_s: float) -> tuple[Evidence]:
    return (Evidence(ranks, f"not heard from for {format_duration(silence_s)}"),)


def silent_nodes(facts: Facts, nodes: Collection[Node], since: float | None = None) -> SilentNodes:
    lost = [rank for rank in facts.job.ranks.values() if rank.node in nodes]
    ranks = numbers_of(rank for rank in lost if rank.report.stage != "exited")
    silence_s = facts.now - (max(node.seen_at for node in nodes) if since is None else since)
    return SilentNodes(
        ranks=ranks,
        hosts=sorted({rank.node.host for rank in lost}),
        waiting=tuple(facts.job.ranks),
        evidence=_unheard(ranks, silence_s),
    )


def is_out_of_contact(facts: Facts) -> bool:
    """Tell whether all ranks' nodes are silent. A launcher's node knows nothing of them."""
    lifecycle, ranks = facts.lifecycle, facts.job.ranks
    overdue = set(lifecycle.overdue)
    if lifecycle.is_unheard or lifecycle.is_over or not overdue:
        return lifecycle.is_unheard
    return bool(ranks) and all(rank.node in overdue for rank in ranks.values())


def find_lost_contact(facts: Facts) -> LostContact | Quiet:
    job, now, stall_after = facts.job, facts.now, facts.options.stall_after
    running = ("starting", "joining", "running")
    ranks = [rank for rank in job.ranks.values() if rank.report.stage in running]
    nodes = {rank.node for rank in ranks if not rank.node.closed}
    is_expected = job.is_paused or any(node.ending for node in job.nodes)
    if is_expected or all(node.may_fall_silent for node in nodes):
        return Quiet("The job does not report. It was ending or being suspended, so this is usual.")
    reception, seen_at = job.reception, max(node.seen_at for node in nodes)
    silence_s, was_deaf = now - job.lag_s - seen_at, reception.missed_at > seen_at
    left_s = UNWITNESSED_STALLS * stall_after - min(silence_s, now - reception.missed_at)
    if not was_deaf and all(node.is_overdue(reception.latest_at) for node in nodes):
        # After a break in all reports, this job's sidecars may only be pausing between two tries.
        retry_s = reception.since + LONGEST_BACKOFF_S + job.lag_s - now
        witnessed_s = max(stall_after - silence_s, retry_s if reception.since > seen_at else 0.0)
        left_s = min(left_s, witnessed_s)
    if left_s > 0:
        waits_for = "No node of the job reports, and the server waits for one to come back."
        return Quiet(waits_for, None if was_deaf else left_s)
    return LostContact(
        ranks=numbers_of(ranks),
        hosts=sorted({node.host for node in nodes}),
        was_deaf=was_deaf,
        evidence=_unheard(numbers_of(ranks), silence_s),
        outlook="harmless" if was_deaf else "fatal",
    )
