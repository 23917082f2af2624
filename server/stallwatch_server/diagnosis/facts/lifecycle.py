"""Whether the job as a whole still runs, and which of its nodes can be heard."""

from dataclasses import dataclass

from stallwatch_server.diagnosis.model import Job, Node, State
from stallwatch_server.diagnosis.policy.durations import CANCELLING_TAKES_S, LAST_REPORTS_S


def _awaits_the_cause(job: Job, now: float) -> bool:
    """Tell whether all known ranks died as they waited, and others have yet to report."""
    return (
        job.lacks_ranks
        and all(rank.report.waiting and not rank.report.failure for rank in job.ranks.values())
        and any(now - node.seen_at < LAST_REPORTS_S for node in job.nodes)
    )


def _awaits_other_nodes(job: Job, now: float) -> bool:
    """Tell whether the job has ended on one node, and others have yet to say how it did there."""
    ends = {node: node.ending for node in job.nodes if node.ending}
    launchers = [node for node, end in ends.items() if end.whole_job and end.status is not None]
    if not launchers:
        return _awaits_the_cause(job, now)
    if len(job.nodes) == 1 and job.ranks:
        return False
    is_recent = now - launchers[0].seen_at < LAST_REPORTS_S
    if all(node.closed or node in launchers or node.is_overdue(now) for node in job.nodes):
        # After a failure, a node that has never reported may be the one that knows why.
        return is_recent and bool(ends[launchers[0]].status) and (job.lacks_ranks or not job.ranks)
    return is_recent or any(end.by_stallwatch for end in ends.values())


@dataclass(frozen=True, slots=True)
class Lifecycle:
    is_over: bool
    status: int | None
    """Of the command that was the whole job, once it has ended."""
    cancelled_at: float | None
    """When it was told to stop, unless it has long since ignored that."""
    is_ended_by_stallwatch: bool
    overdue: list[Node]
    is_unheard: bool
    """No node that should report does."""

    @classmethod
    def of(cls, job: Job, now: float) -> "Lifecycle":
        endings = [(node, node.ending) for node in job.nodes if node.ending]
        statuses = [end.status for _, end in endings if end.whole_job and end.status is not None]
        expected = [node for node in job.nodes if not node.closed]
        overdue = [node for node in expected if node.is_overdue(now - job.lag_s)]
        has_live_ranks = any(rank.report.stage != "exited" for rank in job.ranks.values())
        is_over = bool(statuses) or not expected
        is_over |= len(overdue) == len(expected) and (
            len(expected) < len(job.nodes) or not has_live_ranks
        )
        is_over &= not _awaits_other_nodes(job, now)
        cancellations = [
            node.seen_at - end.cancelled_s
            for node, end in endings
            if end.cancelled_s is not None
            and (is_over or now - node.seen_at + end.cancelled_s < CANCELLING_TAKES_S)
        ]
        return cls(
            is_over=is_over,
            status=statuses[0] if statuses else None,
            cancelled_at=min(cancellations, default=None),
            is_ended_by_stallwatch=any(end.by_stallwatch for _, end in endings),
            overdue=overdue,
            is_unheard=not (is_over or statuses) and len(overdue) == len(expected),
        )

    def final_state(self, job: Job) -> State:
        if self.status is not None:
            return "failed" if self.status else "finished"
        reports = [rank.report for rank in job.ranks.values()]
        statuses = [r.asked_status if r.status is None else r.status for r in reports]
        statuses += [node.ending.status for node in job.nodes if node.ending]
        has_died = any(
            r.framework and r.stage == "exited" and s is None
            for r, s in zip(reports, statuses, strict=False)
        )
        if any(statuses) or (has_died and not any(node.ending for node in job.nodes)):
            return "failed"
        return "finished" if all(report.stage == "exited" for report in reports) else "unknown"
