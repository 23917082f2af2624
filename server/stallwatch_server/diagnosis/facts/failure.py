"""Finds what ended a rank: a fault of its own, another's, a lost node, or somebody's wish."""

from dataclasses import dataclass, replace

from stallwatch_server.diagnosis.facts.aftermath import before_the_timeout, in_the_queues, look_back
from stallwatch_server.diagnosis.facts.exits import RankExit, exits_of, first_to_fall, twins_of
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.facts.nccl import is_awaited_in_nccl
from stallwatch_server.diagnosis.facts.nodes import silent_nodes
from stallwatch_server.diagnosis.facts.rank_groups import positions
from stallwatch_server.diagnosis.facts.serving import trains
from stallwatch_server.diagnosis.hypothesis import Proof, Situation
from stallwatch_server.diagnosis.model import Abstention, Job, Quiet, Rank, numbers_of
from stallwatch_server.diagnosis.policy.durations import (
    LAST_REPORTS_S,
    NEWS_TRAVELS_S,
    SAME_MOMENT_S,
    STOPPING_TAKES_S,
)

_NEWS_AWAITED = Abstention("a rank has just ended, and other nodes may know why")


@dataclass(frozen=True, kw_only=True)
class FirstFailure(Situation):
    """The rank that ended first, with those that raised the same error at the same line."""

    first: RankExit
    alike: list[Rank]
    twins: tuple[int, ...]
    """They were killed too close to it to say which was first."""
    may_follow_the_unheard: bool
    """A rank that has not reported may have failed before it."""


@dataclass(frozen=True, slots=True)
class _Fall:
    exits: list[RankExit]
    first: RankExit | None
    """``None`` where it began with an error that the framework raised."""
    struck: list[RankExit]

    @classmethod
    def of(cls, exits: list[RankExit]) -> "_Fall":
        first = first_to_fall(exits)
        struck = [each for each in exits if each.manner == "struck"]
        if first and struck and first.manner != "raised" and _is_later(first, struck[0]):
            first = None  # The launcher has cleared up after that error.
        return cls(exits, first, struck)

    @property
    def began_at(self) -> float:
        return (self.first or self.struck[0]).at


def _is_later(ended: RankExit, struck: RankExit) -> bool:
    """An error may be noted before the exit that caused it. A node's exits are seen in order."""
    is_in_order = ended.rank.node is struck.rank.node and not struck.rank.report.failure
    is_bystander = ended.looks_cleared_up and ended.was_waiting
    return struck.at < ended.at - (0.0 if is_in_order and is_bystander else SAME_MOMENT_S)


def find_failure(facts: Facts) -> Situation | Quiet | Abstention:
    lifecycle = facts.lifecycle
    exits = exits_of(facts.job)
    found = _find(facts, exits) if exits else Abstention("no rank has failed")
    if isinstance(found, Situation):
        return found if lifecycle.is_over or facts.timeout else _with_waiters(facts, found)
    if lifecycle.is_over or lifecycle.status is not None or lifecycle.cancelled_at is not None:
        return Quiet("The job is ending, so its ranks are not taken to be stalled.")
    if exits and facts.now - exits[-1].at < facts.thresholds.notice_s:
        return Quiet(f"Ranks may be on their way out: {found.reason}.")
    return found


def _with_waiters(facts: Facts, found: Situation) -> Situation:
    told = set(found.ranks)
    evidence = positions(group for group in facts.waiting if told.isdisjoint(group.numbers))
    stalled_s = min((r.report.silent_s for g in facts.waiting for r in g.ranks), default=None)
    if stalled_s is None:
        alive = (rank.report for rank in facts.job.ranks.values() if rank.report.stage != "exited")
        quiet_s = min((report.quiet_s for report in alive), default=0.0)
        stalled_s = quiet_s if quiet_s >= facts.thresholds.stall_s else None
    return replace(found, evidence=(*found.evidence, *evidence), stalled_s=stalled_s)


def _find(facts: Facts, exits: list[RankExit]) -> Situation | Abstention:
    job, lifecycle = facts.job, facts.lifecycle
    if job.world_size == 1 or (lifecycle.status is not None and lifecycle.status <= 0):
        return Abstention("no other rank needed the one that ended")
    may_reset = not lifecycle.is_over and any(each.rank.report.elastic for each in exits)
    is_early = facts.now - exits[0].at < facts.thresholds.stall_s
    if may_reset and (is_early or not facts.graph.waiters):
        return Abstention("an elastic job may go on without the rank that ended")
    fall = _Fall.of(exits)
    first, cancelled_at = fall.first, lifecycle.cancelled_at
    # A launcher's clearing up after a fault looks like a cancellation too, but comes later.
    margin_s = SAME_MOMENT_S if first is None or first.manner == "asked" else 0.0
    if cancelled_at is not None and cancelled_at < fall.began_at + margin_s:
        return Abstention("the job was cancelled")
    # A node that has never reported may still be starting its sidecar.
    news_s = LAST_REPORTS_S if job.lacks_ranks else NEWS_TRAVELS_S
    is_recent = not lifecycle.is_over and facts.now - fall.began_at < news_s
    if first and first.manner == "raised":
        if is_recent and not any(rank.report.operations for rank in job.ranks.values()):
            return Abstention("a rank has raised at start-up, and all may be about to")
        return _blame_first(facts, first, exits)

    # No error of the script's own came first, so the cause may lie with another rank or node.
    busy = {rank.node for rank in job.ranks.values() if rank.report.stage != "exited"}
    unheard = {node for node in busy if not node.closed and node.seen_at < fall.began_at}
    may_follow = first is None or first.may_be_cleared_up
    has_others = first is None or job.lacks_ranks or bool(busy - {first.rank.node})
    if is_recent and (unheard or (may_follow and has_others)):
        return _NEWS_AWAITED
    if unheard and may_follow:
        return replace(silent_nodes(facts, unheard), outlook="fatal")
    # The launcher may have ended a rank before it could record the error that it got.
    victims = fall.struck and [*fall.struck, *(each for each in exits if each.looks_cleared_up)]
    cohorts = facts.graph.cohorts
    may_be_a_victim = facts.timeout or _may_be_a_victim(job, fall)
    if may_be_a_victim and (divergence := look_back(cohorts, victims or exits)):
        return divergence
    aborted = [each for each in exits if each.was_aborted_on_a_device]
    if (first or fall.struck[0]) in aborted and (divergence := in_the_queues(cohorts, aborted)):
        return divergence
    if facts.timeout:
        return before_the_timeout(facts, facts.timeout)
    return _blame_first(facts, first, exits) if first else _failure(job, fall.struck[0], exits)


def _blame_first(facts: Facts, first: RankExit, exits: list[RankExit]) -> Situation | Abstention:
    if first.manner == "asked" and not _was_singled_out(facts, first, exits):
        return Abstention("the job has been told to stop")
    if not _matters(facts, first):
        return Abstention("no rank suffers by the one that left")
    return _failure(facts.job, first, exits)


def _failure(job: Job, first: RankExit, exits: list[RankExit]) -> FirstFailure:
    def error(rank: Rank) -> object:
        failure = rank.report.failure
        return (failure.type, failure.where) if failure else rank

    alike = [each.rank for each in exits if error(each.rank) == error(first.rank)]
    may_follow = first.was_waiting or first.may_be_cleared_up
    may_follow_the_unheard = job.lacks_ranks and first.manner == "killed" and may_follow
    twins = twins_of(first, exits)
    is_doubtful = first.manner == "struck" or may_follow_the_unheard or twins
    # An error on every rank is a plain crash, and the job's own traceback says it all.
    is_crash = len(alike) >= job.world_size and first.manner != "struck"
    # Scripts end the servers that they have started with a signal.
    is_dismissed = job.has_neighbours and first.looks_cleared_up and not trains(first.rank)
    return FirstFailure(
        first=first,
        alike=[first.rank, *(rank for rank in alike if rank is not first.rank)],
        twins=numbers_of(twins),
        may_follow_the_unheard=may_follow_the_unheard,
        ranks=numbers_of(alike),
        waiting=tuple(job.ranks),
        outlook="harmless" if is_crash or is_dismissed else "fatal",
        proof=None if is_doubtful else Proof(),
    )


def _may_be_a_victim(job: Job, fall: _Fall) -> bool:
    """Tell whether a library may have ended the job, from an operation that it could not pair."""
    first = fall.first
    if first is None or first.was_waiting:
        return True
    if not first.may_be_cleared_up:
        return False
    # The kill may come before the error is recorded. By then its group has been doubted.
    ledgers = (each.rank.ledger for each in fall.exits if each.manner == "killed")
    was_refused = any(not group.exact for ledger in ledgers if ledger for group in ledger.groups)
    was_struck = any(each.at <= first.at for each in fall.struck)
    return was_refused or was_struck or _follows_an_exit(job, first)


def _follows_an_exit(job: Job, first: RankExit) -> bool:
    """Tell whether a rank had left before. Some launchers then kill the rest."""
    return any(
        rank.report.status == 0 and rank.node.seen_at - rank.report.exited_s <= first.at
        for rank in job.ranks.values()
    )


def _matters(facts: Facts, first: RankExit) -> bool:
    """Tell whether it is a fault. An exit that may be meant is one only if others suffer by it."""
    graph, report = facts.graph, first.rank.report
    if report.failure or (report.status or 0) < 0 or is_awaited_in_nccl(first.rank, facts.job):
        return True
    if first.manner == "killed" and facts.job.lacks_ranks and facts.lifecycle.status:
        return True  # Nothing is known of some others, but the launcher has failed.
    if first.rank in graph.awaited(graph.waiters).get(graph.cohorts.of[report.rank], ()):
        return True
    others = (rank.report for c in graph.cohorts.all for rank in c.ranks if rank is not first.rank)
    return any(
        other.failure
        or (other.stage == "exited" and other.asked_status is None and other.status != 0)
        for other in others
    ) and (facts.lifecycle.is_over or report.status is not None or report.asked_status is not None)


def _was_singled_out(facts: Facts, first: RankExit, exits: list[RankExit]) -> bool:
    """Tell whether one rank was told to stop, and not the job."""
    if sum(each.manner == "asked" for each in exits) > 1 or first.rank.report.failure:
        return False
    return len(exits) == len(facts.job.ranks) or facts.now - first.at > STOPPING_TAKES_S
