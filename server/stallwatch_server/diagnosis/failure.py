"""What ended a rank: a fault of its own, another's, or somebody's wish."""

from dataclasses import dataclass, replace

from stallwatch_server.diagnosis.absence.timing import Timing
from stallwatch_server.diagnosis.course import Course
from stallwatch_server.diagnosis.divergence.aftermath import look_back
from stallwatch_server.diagnosis.divergence.sides import positions, waiting_side
from stallwatch_server.diagnosis.model import Finding, Job, Node
from stallwatch_server.diagnosis.node_lost import describe_lost_nodes
from stallwatch_server.diagnosis.rank_failed import Casualty, describe_failure, first_to_fall
from stallwatch_server.diagnosis.waits.graph import WaitGraph

_NEWS_TRAVELS_S = 2.0
"""Within this, every node that is alive has reported what a failure did to its ranks."""
_SAME_MOMENT_S = 0.1
_STOPPING_TAKES_S = 30.0


@dataclass(frozen=True, slots=True)
class _Fall:
    casualties: list[Casualty]
    first: Casualty | None
    """``None`` where it began with an error that the framework raised."""
    struck: list[Casualty]

    @classmethod
    def of(cls, casualties: list[Casualty]) -> "_Fall":
        first = first_to_fall(casualties)
        struck = [each for each in casualties if each.manner == "struck"]
        is_later = first and struck and struck[0].at < first.at - _SAME_MOMENT_S
        if first and is_later and first.manner != "raised":
            first = None  # The launcher has cleared up after that error.
        return cls(casualties, first, struck)

    @property
    def began_at(self) -> float:
        return (self.first or self.struck[0]).at


def find_failure(
    job: Job, course: Course, casualties: list[Casualty], graph: WaitGraph, timing: Timing
) -> Finding | None:
    if job.world_size == 1 or (course.status is not None and course.status <= 0):
        return None  # No other rank needed it, the job got over it, or the launcher was killed.
    age_s = course.now - casualties[0].at
    may_reset = not course.is_over and any(each.rank.report.elastic for each in casualties)
    if may_reset and (age_s < timing.stall_s or not graph.waiters):
        return None
    finding = _explain(job, course, _Fall.of(casualties), graph)
    if finding is None or course.is_over:
        return finding
    waiters = [waiting_side(cohort) for cohort in graph.waiters]
    is_told = {number for line in finding.evidence for number in line.ranks}
    evidence = positions(side for side in waiters if is_told.isdisjoint(side.numbers))
    stalled_s = min((rank.report.silent_s for s in waiters for rank in s.ranks), default=None)
    if stalled_s is None:
        alive = (rank.report for rank in job.ranks.values() if rank.report.stage != "exited")
        quiet_s = min((report.quiet_s for report in alive), default=0.0)
        stalled_s = quiet_s if quiet_s >= timing.stall_s else None
    return replace(finding, evidence=(*finding.evidence, *evidence), stalled_s=stalled_s)


def _explain(job: Job, course: Course, fall: _Fall, graph: WaitGraph) -> Finding | None:
    if _was_cancelled(course, fall):
        return None
    if fall.first and fall.first.manner == "raised":
        if _may_strike_all(job, course, fall):
            return None
        return _blame_first(job, course, fall.first, fall.casualties, graph)
    return _explain_sudden_end(job, course, fall, graph)


def _was_cancelled(course: Course, fall: _Fall) -> bool:
    """A launcher's clearing up after a fault looks like a cancellation too, but comes later."""
    margin_s = _SAME_MOMENT_S if fall.first is None or fall.first.manner == "asked" else 0.0
    return course.cancelled_at is not None and course.cancelled_at < fall.began_at + margin_s


def _is_recent(course: Course, fall: _Fall) -> bool:
    return not course.is_over and course.now - fall.began_at < _NEWS_TRAVELS_S


def _may_strike_all(job: Job, course: Course, fall: _Fall) -> bool:
    """Before the first operation, the others may be about to raise the same."""
    has_begun = any(rank.report.operations for rank in job.ranks.values())
    return not has_begun and _is_recent(course, fall)


def _explain_sudden_end(job: Job, course: Course, fall: _Fall, graph: WaitGraph) -> Finding | None:
    """No error of the script's own came first, so the cause may lie with another rank or node."""
    first = fall.first
    busy = {rank.node for rank in job.ranks.values() if rank.report.stage != "exited"}
    unheard = [node for node in busy if not node.closed and node.seen_at < fall.began_at]
    may_follow = first is None or first.may_be_cleared_up
    has_others = first is None or job.lacks_ranks or bool(busy - {first.rank.node})
    if (unheard or (may_follow and has_others)) and _is_recent(course, fall):
        return None  # Another node's report of the real cause may still be on its way.
    if unheard and may_follow:
        return _blame_nodes(job, course, unheard)
    victims = fall.struck or fall.casualties
    if _may_be_a_victim(job, fall) and (finding := look_back(graph.cohorts, victims)):
        return finding
    if first is None:
        return _blame_the_absent(job, fall.struck, fall.casualties)
    return _blame_first(job, course, first, fall.casualties, graph)


def _blame_first(
    job: Job, course: Course, first: Casualty, casualties: list[Casualty], graph: WaitGraph
) -> Finding | None:
    if first.manner == "asked" and not _was_singled_out(job, course, first, casualties):
        return None
    return describe_failure(job, first, casualties) if _matters(first, course, graph) else None


def _may_be_a_victim(job: Job, fall: _Fall) -> bool:
    """A library may also end the job from inside an operation that it cannot pair."""
    first = fall.first
    if first is None or first.was_waiting:
        return True
    if not first.may_be_cleared_up:
        return False
    # The kill may come before the error is recorded. By then its group has been doubted.
    ledgers = (each.rank.ledger for each in fall.casualties if each.manner == "killed")
    was_refused = any(not group.exact for ledger in ledgers if ledger for group in ledger.groups)
    was_struck = any(each.at <= first.at for each in fall.struck)
    return was_refused or was_struck or _follows_an_exit(job, first)


def _follows_an_exit(job: Job, first: Casualty) -> bool:
    """Some launchers kill the rest when a rank leaves without a word to the framework."""
    return any(
        rank.report.status == 0 and rank.node.seen_at - rank.report.exited_s <= first.at
        for rank in job.ranks.values()
    )


def _matters(casualty: Casualty, course: Course, graph: WaitGraph) -> bool:
    """An exit that the script may have meant is a fault only if another rank suffers by it."""
    report = casualty.rank.report
    if report.failure or (report.status or 0) < 0:
        return True
    if casualty.rank in graph.awaited(graph.waiters).get(graph.cohorts.of[report.rank], ()):
        return True
    others = (
        rank.report for c in graph.cohorts.all for rank in c.ranks if rank is not casualty.rank
    )
    return any(
        other.failure
        or (other.stage == "exited" and other.asked_status is None and other.status != 0)
        for other in others
    ) and (course.is_over or report.status is not None or report.asked_status is not None)


def _was_singled_out(job: Job, course: Course, first: Casualty, casualties: list[Casualty]) -> bool:
    """One rank was told to stop, and not the job."""
    if sum(each.manner == "asked" for each in casualties) > 1 or first.rank.report.failure:
        return False
    return len(casualties) == len(job.ranks) or course.now - first.at > _STOPPING_TAKES_S


def _blame_nodes(job: Job, course: Course, nodes: list[Node]) -> Finding | None:
    silence_s = course.now - max(node.seen_at for node in nodes)
    return describe_lost_nodes(job, {node.id for node in nodes}, silence_s)


def _blame_the_absent(job: Job, struck: list[Casualty], casualties: list[Casualty]) -> Finding:
    """The framework gave up, as on a timeout, and the ledgers do not say why."""
    finding = describe_failure(job, struck[0], casualties)
    return replace(
        finding,
        certainty="likely",
        severity="page",
        advice="the framework raised this in a collective. If it is a timeout or a broken "
        "connection, look first at the ranks that did not raise, then at the network.",
    )
