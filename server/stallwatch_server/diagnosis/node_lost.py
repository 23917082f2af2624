"""A node has stopped reporting, and the others wait for its ranks."""

from collections.abc import Collection

from stallwatch_server.diagnosis.course import Course
from stallwatch_server.diagnosis.model import Evidence, Finding, Job
from stallwatch_server.text.words import agree, format_duration, name_ranks

_MARGIN_S = 5.0
_HOSTS_NAMED = 4


def sort_silent_nodes(job: Job, course: Course) -> tuple[set[str], set[str]]:
    """Those that may be lost, and those without which the job went on: only their sidecar is."""
    if not course.overdue:
        return set(), set()
    silent = {node.id for node in course.overdue}
    heard = (rank for rank in job.ranks.values() if rank.node.id not in silent)
    moved_at = max(
        (
            rank.node.seen_at - rank.report.silent_s
            for rank in heard
            if rank.report.stage == "running"
        ),
        default=float("-inf"),
    )
    mute = {n.id for n in course.overdue if moved_at > n.seen_at + n.interval_s + _MARGIN_S}
    return silent - mute, mute


def name_some(hosts: list[str]) -> str:
    rest = len(hosts) - _HOSTS_NAMED
    return ", ".join(hosts[:_HOSTS_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")


def describe_lost_nodes(job: Job, nodes: Collection[str], silence_s: float) -> Finding | None:
    lost = [rank for rank in job.ranks.values() if rank.node.id in nodes]
    ranks = tuple(sorted(rank.number for rank in lost if rank.report.stage != "exited"))
    if not ranks:
        return None
    hosts = sorted({rank.node.host for rank in lost})
    named = name_some(hosts)
    return Finding(
        kind="node_lost",
        severity="page",
        certainty="likely",
        ranks=ranks,
        waiting=tuple(sorted(job.ranks.keys() - ranks)),
        summary=f"{named} {agree(hosts, 'has', 'have')} stopped reporting, "
        f"and the other ranks cannot go on without {name_ranks(ranks)}.",
        advice=f"check the power, the network link and the kernel's log of {named}, "
        "then start the job again without it.",
        evidence=(Evidence(ranks, f"not heard from for {format_duration(silence_s)}"),),
    )
