"""Whether the job as a whole still runs, and which of its nodes can be heard."""

from dataclasses import dataclass

from stallwatch_server.diagnosis.model import Job, Node, State

_LAST_REPORTS_S = 4.0
_CANCELLING_TAKES_S = 60.0


def _awaits_other_nodes(job: Job, now: float) -> bool:
    """A launcher returns before the other nodes have said what became of their ranks."""
    ends = {node: node.ending for node in job.nodes if node.ending}
    launchers = [node for node, end in ends.items() if end.whole_job and end.status is not None]
    if all(node.closed or node in launchers or node.is_overdue(now) for node in job.nodes):
        return False
    is_being_ended = any(end.by_stallwatch for end in ends.values())
    return is_being_ended or now - launchers[0].seen_at < _LAST_REPORTS_S


@dataclass(frozen=True, slots=True)
class Course:
    now: float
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
    def of(cls, job: Job, now: float) -> "Course":
        endings = [(node, node.ending) for node in job.nodes if node.ending]
        statuses = [end.status for _, end in endings if end.whole_job and end.status is not None]
        expected = [node for node in job.nodes if not node.closed]
        overdue = [node for node in expected if node.is_overdue(now)]
        has_live_ranks = any(rank.report.stage != "exited" for rank in job.ranks.values())
        is_over = not expected or (bool(statuses) and not _awaits_other_nodes(job, now))
        is_over |= len(overdue) == len(expected) and (
            len(expected) < len(job.nodes) or not has_live_ranks
        )
        cancellations = [
            node.seen_at - end.cancelled_s
            for node, end in endings
            if end.cancelled_s is not None
            and (is_over or now - node.seen_at + end.cancelled_s < _CANCELLING_TAKES_S)
        ]
        return cls(
            now=now,
            is_over=is_over,
            status=statuses[0] if statuses else None,
            cancelled_at=min(cancellations, default=None),
            is_ended_by_stallwatch=any(end.by_stallwatch for _, end in endings),
            overdue=overdue,
            is_unheard=not is_over and len(overdue) == len(expected),
        )

    def final_state(self, job: Job) -> State:
        if self.status is not None:
            return "failed" if self.status else "finished"
        reports = [rank.report for rank in job.ranks.values()]
        statuses = [r.asked_status if r.status is None else r.status for r in reports]
        statuses += [node.ending.status for node in job.nodes if node.ending]
        if any(statuses):
            return "failed"
        return "finished" if all(report.stage == "exited" for report in reports) else "unknown"
