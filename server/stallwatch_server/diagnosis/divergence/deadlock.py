"""A finding for ranks that can never move."""

from dataclasses import replace

from stallwatch_server.diagnosis.absence.timing import Timing
from stallwatch_server.diagnosis.divergence.mismatch import find_mismatch
from stallwatch_server.diagnosis.divergence.parting import partings
from stallwatch_server.diagnosis.divergence.sides import (
    Side,
    ended_sides,
    is_branch,
    numbers_in,
    positions,
    waiting_side,
)
from stallwatch_server.diagnosis.divergence.uneven import find_uneven_batches
from stallwatch_server.diagnosis.model import Finding, Job, Rank
from stallwatch_server.diagnosis.rank_failed import describe_early_exit
from stallwatch_server.diagnosis.waits.book import MESSAGES
from stallwatch_server.diagnosis.waits.cohorts import Cohort, Cohorts
from stallwatch_server.diagnosis.waits.graph import Deadlock, WaitGraph

_STACKS_AWAITED_S = 3.0


def find_deadlock(job: Job, graph: WaitGraph, timing: Timing) -> Finding | None:
    likely = graph.deadlock(proven=False) if graph.waiters else None
    if likely is None:
        return _find_false_pairing(job, graph)
    proven = graph.deadlock(proven=True) if _sees_everything(job, graph) else None
    if proven and not _is_beyond_doubt(proven):
        proven = None
    deadlock = proven or likely
    stalled_s = min(rank.report.silent_s for cohort in deadlock.core for rank in cohort.ranks)
    if not proven and stalled_s < timing.notice_s:
        return None
    sides, behind = _share_out(deadlock, graph.cohorts)
    stuck = numbers_in([*sides, *behind])
    for cohort, ranks in deadlock.departed.items():
        sides += ended_sides(cohort.book, ranks)
    finding = explain_divergence(sides)
    is_due = proven or stalled_s >= (
        timing.busy_s if _has_busy_threads(deadlock.core) else timing.stall_s
    )
    return replace(
        finding,
        certainty="proven" if proven else "likely",
        severity="page" if is_due else "notice",
        waiting=tuple(sorted(set(stuck).difference(finding.ranks))),
        evidence=(*finding.evidence, *positions(behind)),
        stalled_s=stalled_s,
    )


def _find_false_pairing(job: Job, graph: WaitGraph) -> Finding | None:
    """All ranks wait, after tensors of different sizes were paired.

    A signature is that of a call's first tensor, so for later ones the loops must agree with it.
    """
    if len(graph.waiters) < max(len(graph.cohorts.all), 2) or not _sees_everything(job, graph):
        return None
    sides = [waiting_side(cohort) for cohort in graph.waiters]
    if any(side.call and side.call.soft for side in sides):
        return None
    parting = next(partings(sides), None)
    if parting is None:
        return None
    finding = find_uneven_batches(sides)
    is_first = all(side.call and side.call.submitted == 1 for side in parting)
    if finding is None and is_first and not any(side.later for side in parting):
        finding = find_mismatch(sides)
    if finding is None:
        return None
    return replace(
        finding,
        waiting=tuple(sorted(job.ranks.keys() - finding.ranks)),
        stalled_s=min(rank.report.silent_s for rank in job.ranks.values()),
    )


def _share_out(deadlock: Deadlock, cohorts: Cohorts) -> tuple[list[Side], list[Side]]:
    """Those in the core or in the same collective as one of it, and those held up behind them."""

    def place(cohort: Cohort) -> object:
        wait = cohort.book.main.waits[0]
        call = cohort.book.call_of(wait)
        is_own = call.needs in MESSAGES
        return cohort if is_own else (cohort.book.group_of(call).key, wait.number, wait.name)

    # Ranks that have only just come to the same collective prove nothing, but share its fate.
    latecomers = {
        cohort.book: cohort.ranks
        for cohort in cohorts.all
        if cohort.condition == "moving" and not cohort.book.waits_for_messages
    }

    def side_of(cohort: Cohort) -> Side:
        return replace(waiting_side(cohort), ranks=cohort.ranks + latecomers.pop(cohort.book, []))

    places = set(map(place, deadlock.core))
    sides = [(side_of(cohort), place(cohort) in places) for cohort in deadlock.stuck]
    return [side for side, is_in in sides if is_in], [side for side, is_in in sides if not is_in]


def explain_divergence(sides: list[Side]) -> Finding:
    if uneven := find_uneven_batches(sides):
        return uneven
    ended = [side for side in sides if side.call is None]
    waiting = [side for side in sides if side.call]
    quitters = [side for side in ended if _has_quit(side)]
    if ended and not quitters and not any(map(_is_optional, waiting)):
        quitters = ended
    if quitters:
        finding = describe_early_exit([rank for side in quitters for rank in side.ranks])
        evidence = (*finding.evidence, *positions(waiting))
        return replace(finding, waiting=numbers_in(waiting), evidence=evidence)
    return find_mismatch(sides)


def _has_quit(side: Side) -> bool:
    """It did not get to the end of its script."""
    if side.book.is_leaving:
        return False
    return any(map(is_branch, side.path)) or any(r.report.asked_status != 0 for r in side.ranks)


def _is_optional(side: Side) -> bool:
    """Other ranks can have got to their end without it."""
    return any(map(is_branch, side.path)) or (side.call is not None and side.call.needs in MESSAGES)


def _sees_everything(job: Job, graph: WaitGraph) -> bool:
    is_whole = len(graph.cohorts.of) >= job.world_size and not job.doubles
    return is_whole and not any(rank.report.blind for rank in job.ranks.values())


def _is_beyond_doubt(deadlock: Deadlock) -> bool:
    departed = [rank for ranks in deadlock.departed.values() for rank in ranks]
    if any(rank.report.elastic and rank.report.asked_status != 0 for rank in departed):
        return False  # The job expects that, and is about to reset.
    if not any(cohort.book.waits_for_messages for cohort in deadlock.core):
        return True
    # The missing message may be the first that some thread ever sends.
    cohorts = [*deadlock.core, *(c for c in deadlock.departed if c.condition != "gone")]
    return not any(_may_have_unseen_sender(c, rank) for c in cohorts for rank in c.ranks)


def _may_have_unseen_sender(cohort: Cohort, rank: Rank) -> bool:
    process = rank.report.process
    if process is None or not process.threads:
        return rank.report.silent_s < _STACKS_AWAITED_S
    users = sum(
        thread.count
        for thread in process.threads
        if not thread.main and any(frame.user for frame in thread.stack or ())
    )
    return users > sum(not thread.main for thread in cohort.book.ledger.threads)


def _has_busy_threads(cohorts: list[Cohort]) -> bool:
    """One of them may be working on what will end the wait."""
    processes = (rank.report.process for cohort in cohorts for rank in cohort.ranks)
    return any(
        thread.working and (thread.holds_gil or not thread.main) and thread.stack
        for process in processes
        if process
        for thread in process.threads
    )
