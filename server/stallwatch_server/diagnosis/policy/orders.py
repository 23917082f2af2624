"""Decides what may be done to a stalled job: pausing ranks for their stacks, and ending it."""

import math

from stallwatch_agent.wire.report import EndOrder
from stallwatch_server.diagnosis.model import (
    Diagnosis,
    Finding,
    Job,
    Options,
)
from stallwatch_server.diagnosis.policy.durations import (
    ACT_AFTER_STALLS,
    NATIVE_STACKS_TAKE_S,
    STACKS_AWAITED_S,
)

_MOST_PAUSED = 64


def ranks_to_pause(diagnosis: Diagnosis) -> tuple[int, ...]:
    """Name the ranks whose native stacks are worth a pause: those of a stall that pages."""
    stall, quiet = diagnosis.stall, diagnosis.quiet
    if stall is None or stall.stalled_s is None or stall.kind == "slow_phase":
        return ()
    left_s = math.inf if quiet is None or quiet.pages_in_s is None else quiet.pages_in_s
    if stall.severity != "page" and left_s > min(NATIVE_STACKS_TAKE_S, stall.stalled_s / 2):
        return ()
    # Of a proven deadlock, the ranks' own lines say all.
    is_explained = stall.certainty == "proven" and stall.kind != "exit_hang"
    return () if is_explained else (stall.ranks or stall.waiting)[:_MOST_PAUSED]


def end_order(
    job: Job, stall: Finding, incident: str, options: Options, paged_s: float
) -> EndOrder | None:
    """Decide whether to end a job that opted in. The stall has been a page for ``paged_s``."""
    if stall.severity != "page" or stall.stalled_s is None or stall.is_warning:
        return None
    chosen, restarts = job.info.options, job.info.restarts
    if stall.kind == "exit_hang" and chosen.on_exit_hang == "finish":
        if not _has_come_to_rest(job):
            return None
        status = _asked_status(job)
        return EndOrder(action="finish", incident=incident, restarts=restarts, status=status)
    if chosen.on_stall == "notify" or stall.stalled_s < chosen.end_after:
        return None
    lasted_s = stall.stalled_s if stall.lasted_s is None else stall.lasted_s
    act_after = (1 if stall.is_hopeless else ACT_AFTER_STALLS) * options.stall_after
    act_after = chosen.act_after or max(act_after, options.busy_after * stall.may_be_queued)
    if stall.certainty != "proven" and lasted_s < act_after:
        return None
    if paged_s < STACKS_AWAITED_S and not _has_stacks(job):
        return None
    # A script that has run to its end must not be run again.
    action = "kill" if stall.kind == "exit_hang" else chosen.on_stall
    return EndOrder(action=action, incident=incident, restarts=restarts)


def _has_stacks(job: Job) -> bool:
    return all(r.report.process or r.report.stage == "exited" for r in job.ranks.values())


def _has_come_to_rest(job: Job) -> bool:
    """On every node, since ending one node's ranks makes the launcher end the rest."""
    alive = [rank.report for rank in job.ranks.values() if rank.report.stage != "exited"]
    return all(report.process and not report.process.may_be_writing for report in alive)


def _asked_status(job: Job) -> int | None:
    reports = [job.ranks[number].report for number in sorted(job.ranks)]
    statuses = [r.status if r.asked_status is None else r.asked_status for r in reports]
    if None in statuses or len(statuses) < job.world_size:
        return None
    return next(filter(None, statuses), 0)
