"""Whether a job that has opted in is to be ended now."""

from stallwatch_agent.wire.report import EndOrder
from stallwatch_server.diagnosis.model import Finding, Job, Options, Rank

SETTLED_S = 1.0
_ELASTIC_SETTLED_S = 3.0
_ACT_AFTER_STALLS = 5
_STACKS_AWAITED_S = 8.0


def end_order(
    job: Job, stall: Finding, incident: str, options: Options, paged_s: float
) -> EndOrder | None:
    """``paged_s`` is the time for which the stall has been a page."""
    if stall.severity != "page" or stall.stalled_s is None:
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
    act_after = chosen.act_after or _ACT_AFTER_STALLS * options.stall_after
    if stall.certainty != "proven" and lasted_s < act_after:
        return None
    if paged_s < _STACKS_AWAITED_S and not _has_stacks(job):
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


def has_settled(rank: Rank) -> bool:
    report = rank.report
    return rank.confirmed and report.silent_s >= (
        _ELASTIC_SETTLED_S if report.elastic else SETTLED_S
    )
