"""Finds ranks that wait in operations which can never complete."""

from dataclasses import dataclass, replace
from functools import cached_property

from stallwatch_server.diagnosis.facts.cohorts import Cohort, Cohorts
from stallwatch_server.diagnosis.facts.device import is_working
from stallwatch_server.diagnosis.facts.early_exit import EarlyExit, find_early_exit
from stallwatch_server.diagnosis.facts.first_divergence import divergences, find_first
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.facts.ledger_index import MESSAGES
from stallwatch_server.diagnosis.facts.parting import Parting
from stallwatch_server.diagnosis.facts.rank_groups import (
    RankGroup,
    ended_groups,
    numbers_in,
    positions,
    waiting_group,
)
from stallwatch_server.diagnosis.facts.wait_graph import Deadlock, WaitGraph
from stallwatch_server.diagnosis.hypothesis import Proof, Situation
from stallwatch_server.diagnosis.model import Abstention, Job, Rank
from stallwatch_server.diagnosis.policy.durations import FIRST_STACKS_S


@dataclass(frozen=True, kw_only=True)
class Divergence(Situation):
    """Groups of ranks that have gone different ways."""

    groups: list[RankGroup]
    needs_counts: bool = False
    """The only sign is a difference of size, so it holds only if the loops' counts agree."""

    @cached_property
    def parting(self) -> Parting:
        return Parting(find_first(self.groups))

    @cached_property
    def early_exit(self) -> EarlyExit | None:
        return find_early_exit(self.parting)


def find_deadlock(facts: Facts) -> Divergence | Abstention:
    job, graph = facts.job, facts.graph
    likely = graph.deadlock(proven=False) if graph.waiters else None
    if likely is None:
        return _find_false_pairing(facts) or Abstention("no ranks wait for one another")
    proven = graph.deadlock(proven=True) if _sees_everything(job, graph) else None
    if proven and not _is_beyond_doubt(proven):
        proven = None
    deadlock = proven or likely
    stalled_s = min(rank.report.silent_s for cohort in deadlock.core for rank in cohort.ranks)
    if not proven and stalled_s < facts.thresholds.notice_s:
        return Abstention("ranks have just begun to wait for one another, which may yet end")
    groups, behind = _share_out(deadlock, graph.cohorts)
    stuck = numbers_in([*groups, *behind])
    for cohort, ranks in deadlock.departed.items():
        groups += ended_groups(cohort.index, ranks)
    return Divergence(
        groups=groups,
        waiting=stuck,
        evidence=tuple(positions(behind)),
        stalled_s=stalled_s,
        outlook="working" if not proven and _has_busy_threads(deadlock.core) else "waiting",
        proof=Proof() if proven else None,
    )


def _find_false_pairing(facts: Facts) -> Divergence | None:
    """Find a job in which all ranks wait, after tensors of different sizes were paired."""
    job, graph = facts.job, facts.graph
    if len(graph.waiters) < max(len(graph.cohorts.all), 2) or not _sees_everything(job, graph):
        return None
    first = next(divergences(facts.waiting), None)
    if first is None or any(map(_may_only_seem_to_wait, facts.waiting)):
        return None
    # The size that a ledger gives is that of the call's first tensor.
    is_exact = all(g.call and g.call.submitted == 1 and not g.later for g in first)
    return Divergence(
        groups=facts.waiting,
        needs_counts=not is_exact,
        waiting=tuple(job.ranks),
        stalled_s=min(rank.report.silent_s for rank in job.ranks.values()),
        proof=Proof(),
    )


def _may_only_seem_to_wait(group: RankGroup) -> bool:
    call = group.call
    return call is not None and (call.soft or group.index.group_of(call).on_device)


def _share_out(deadlock: Deadlock, cohorts: Cohorts) -> tuple[list[RankGroup], list[RankGroup]]:
    """Split the stuck ranks into those in the core's collectives, and those behind them."""

    def place(cohort: Cohort) -> object:
        wait = cohort.index.main.waits[0]
        call = cohort.index.call_of(wait)
        is_own = call.needs in MESSAGES
        return cohort if is_own else (cohort.index.group_of(call).key, wait.number, wait.name)

    # Ranks that have only just come to the same collective prove nothing, but share its fate.
    latecomers = {
        cohort.index: cohort.ranks
        for cohort in cohorts.all
        if cohort.condition == "moving" and not cohort.index.waits_for_messages
    }

    def group_of(cohort: Cohort) -> RankGroup:
        return replace(waiting_group(cohort), ranks=cohort.ranks + latecomers.pop(cohort.index, []))

    places = set(map(place, deadlock.core))
    groups = [(group_of(cohort), place(cohort) in places) for cohort in deadlock.stuck]
    return [group for group, is_in in groups if is_in], [
        group for group, is_in in groups if not is_in
    ]


def _sees_everything(job: Job, graph: WaitGraph) -> bool:
    is_whole = len(graph.cohorts.of) >= job.world_size and not job.doubles
    return is_whole and not any(rank.report.blind for rank in job.ranks.values())


def _is_beyond_doubt(deadlock: Deadlock) -> bool:
    departed = [rank for ranks in deadlock.departed.values() for rank in ranks]
    if any(rank.report.elastic and rank.report.asked_status != 0 for rank in departed):
        return False  # The job expects that, and is about to reset.
    if not any(cohort.index.waits_for_messages for cohort in deadlock.core):
        return True
    # The missing message may be the first that some thread ever sends.
    cohorts = [*deadlock.core, *(c for c in deadlock.departed if c.condition != "gone")]
    return not any(_may_have_unseen_sender(c, rank) for c in cohorts for rank in c.ranks)


def _may_have_unseen_sender(cohort: Cohort, rank: Rank) -> bool:
    process = rank.report.process
    if process is None or not process.threads:
        return rank.report.silent_s < FIRST_STACKS_S
    users = sum(
        thread.count
        for thread in process.threads
        if not thread.main and any(frame.user for frame in thread.stack or ())
    )
    return users > sum(not thread.main for thread in cohort.index.ledger.threads)


def _has_busy_threads(cohorts: list[Cohort]) -> bool:
    """Tell whether a thread may be working on what will end the wait."""
    reports = (rank.report for cohort in cohorts for rank in cohort.ranks)
    return any(
        is_working(thread, report) and (thread.holds_gil or not thread.main) and thread.stack
        for report in reports
        if report.process
        for thread in report.process.threads
    )
