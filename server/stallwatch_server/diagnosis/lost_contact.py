"""No node that has ranks reports any more: the job has died, or the way to it has."""

from stallwatch_agent.wire.backoff import LONGEST_BACKOFF_S
from stallwatch_server.diagnosis.course import Course
from stallwatch_server.diagnosis.model import CONTACT, Evidence, Finding, Job, Options
from stallwatch_server.diagnosis.node_lost import name_some
from stallwatch_server.text.words import format_duration

_UNWITNESSED_STALLS = 5
"""Where the server has heard nobody else either, the fault may well be its own."""


def is_out_of_contact(job: Job, course: Course) -> bool:
    """A launcher's node may still report, and knows nothing of the ranks."""
    overdue = set(course.overdue)
    if course.is_unheard or course.is_over or not overdue:
        return course.is_unheard
    return bool(job.ranks) and all(rank.node in overdue for rank in job.ranks.values())


def find_lost_contact(job: Job, course: Course, options: Options) -> Finding | None:
    running = ("starting", "joining", "running")
    ranks = [rank for rank in job.ranks.values() if rank.report.stage in running]
    nodes = {rank.node for rank in ranks if not rank.node.closed}
    if not nodes or job.is_paused or any(node.ending for node in job.nodes):
        return None
    if all(node.may_fall_silent for node in nodes):
        return None
    hearing, seen_at = job.hearing, max(node.seen_at for node in nodes)
    silence_s = course.now - job.lag_s - seen_at
    is_witnessed = all(node.is_overdue(hearing.latest_at) for node in nodes)
    # After a break in all reports, this job's sidecars may only be pausing between two tries.
    heard_s = course.now - job.lag_s - hearing.since - LONGEST_BACKOFF_S
    is_due = silence_s >= options.stall_after and (hearing.since <= seen_at or heard_s >= 0)
    is_explained = hearing.missed_at > seen_at
    unwitnessed_s = min(silence_s, course.now - hearing.missed_at)
    is_soon_enough = is_witnessed and is_due and not is_explained
    if not is_soon_enough and unwitnessed_s < _UNWITNESSED_STALLS * options.stall_after:
        return None
    numbers = tuple(sorted(rank.number for rank in ranks))
    named = name_some(sorted({node.host for node in nodes}))
    possibly = "ended while the server could not hear it" if is_explained else "died"
    return Finding(
        kind="node_lost",
        severity="notice" if is_explained else "page",
        certainty="likely",
        ranks=numbers,
        summary=f"The server has lost contact with {named}, and so with the whole job. "
        f"It may have {possibly}, or may be running on without a way to the server.",
        advice=f"ask the scheduler whether the job still runs, and check the power, the network "
        f"link and the kernel's log of {named}.",
        evidence=(Evidence(numbers, f"not heard from for {format_duration(silence_s)}"),),
        topic=CONTACT,
        fingerprint=str(max(rank.report.progress for rank in ranks)),
    )
