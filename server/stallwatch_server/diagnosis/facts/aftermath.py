"""Looks back from the errors that a framework raises on the ranks that did nothing wrong."""

from stallwatch_server.diagnosis.facts.blocking import BlockingRanks, NobodyMissing, on_devices
from stallwatch_server.diagnosis.facts.cohorts import Cohorts
from stallwatch_server.diagnosis.facts.deadline import Timeout
from stallwatch_server.diagnosis.facts.divergence import Divergence
from stallwatch_server.diagnosis.facts.exits import RankExit, name_failure
from stallwatch_server.diagnosis.facts.first_divergence import cannot_pair
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.facts.ledger_index import LedgerIndex
from stallwatch_server.diagnosis.facts.rank_groups import (
    RankGroup,
    ended_groups,
    numbers_in,
    positions,
    waiting_group,
)
from stallwatch_server.diagnosis.hypothesis import Proof, Situation
from stallwatch_server.diagnosis.model import Evidence, Rank


def look_back(cohorts: Cohorts, victims: list[RankExit]) -> Divergence | None:
    """Find the divergence that the ledgers show before these errors, if there is one."""
    groups = _last_positions(cohorts, {victim.rank.number for victim in victims})
    return _divergence(groups, victims)


def in_the_queues(cohorts: Cohorts, victims: list[RankExit]) -> Divergence | None:
    """Compare what the hosts have queued on their devices, though they may not wait for it."""
    hosts = [cohort for cohort in cohorts.all if cohort.ranks[0].report.device]
    groups = [group for each in hosts if (group := _failed_group(each.index, each.ranks))]
    return _divergence(groups, victims)


def _divergence(groups: list[RankGroup], victims: list[RankExit]) -> Divergence | None:
    if groups and all(group.call for group in groups) and not cannot_pair(groups):
        groups = _parted_leaders(groups, victims)
    if not any(group.call for group in groups):
        return None
    first = victims[0].rank
    return Divergence(
        groups=groups,
        ranks=(first.number, *numbers_in(groups)),
        waiting=numbers_in(group for group in groups if group.call),
        evidence=(_end_of(first),),
        proof=Proof(),
    )


def _end_of(rank: Rank) -> Evidence:
    where = rank.report.failure.where if rank.report.failure else None
    return Evidence((rank.number,), f"then {name_failure(rank.report)}", where)


def before_the_timeout(facts: Facts, timeout: Timeout) -> Situation:
    """Go back to the stall that the framework has ended, whose waiting ranks did nothing wrong."""
    cohorts, victim, stalled_s = facts.graph.cohorts, timeout.victim.rank, timeout.timeout_s
    groups = [group for group in _last_positions(cohorts, {victim.number}) if group.call]
    waiting, end = numbers_in(groups), _end_of(victim)
    evidence = (*positions(groups), end)
    if timeout.awaited:
        return BlockingRanks(
            blocking=timeout.awaited, waiting=waiting, evidence=evidence, stalled_s=stalled_s
        )
    if timeout.is_cycle:
        return Divergence(groups=groups, waiting=waiting, evidence=(end,), stalled_s=stalled_s)
    found = NobodyMissing(waiting=waiting, evidence=evidence, stalled_s=stalled_s)
    members = {cohort: cohort.ranks for cohort in cohorts.all}
    return on_devices(facts, found, members) if victim.report.device else found


def _parted_leaders(groups: list[RankGroup], victims: list[RankExit]) -> list[RankGroup]:
    """Compare the furthest ranks alone: the error may have come before the rest had submitted."""
    counts = [victim.rank.report.operations for victim in victims]
    for reached in sorted({counts[0], max(counts)}):
        leaders = [group for group in groups if group.ranks[0].report.operations >= reached]
        if leaders and cannot_pair(leaders):
            return leaders
    return []


def _last_positions(cohorts: Cohorts, victims: set[int]) -> list[RankGroup]:
    groups = []
    for cohort in cohorts.all:
        index = cohort.index
        if index.main.waits and not index.is_leaving:
            groups.append(waiting_group(cohort, is_past=cohort.condition == "gone"))
            continue
        struck = [rank for rank in cohort.ranks if rank.number in victims]
        if struck and (group := _failed_group(index, struck)):
            groups.append(group)
        ended = [r for r in cohort.ranks if r.number not in victims and _has_ended_well(r, index)]
        groups += ended_groups(index, ended)
    return groups


def _has_ended_well(rank: Rank, index: LedgerIndex) -> bool:
    report = rank.report
    return not report.failure and (index.is_leaving or 0 in (report.asked_status, report.status))


def _failed_group(index: LedgerIndex, ranks: list[Rank]) -> RankGroup | None:
    """Place failed ranks at the latest call from their error's line, or else at the busiest."""
    failure = ranks[0].report.failure
    latest = [history[-1] for key in index.groups if (history := index.history(key))]
    if not latest:
        return None
    where = failure.where if failure else None
    call = max(latest, key=lambda call: (call.site.where == where, call.submitted))
    tensors = [each for each in index.ledger.tensors if index.ledger.calls[each.call] is call]
    newest = max(tensors, key=lambda each: (each.submitted, each.pending), default=None)
    return RankGroup(
        ranks, index, call, newest.names[-1] if newest and newest.names else None, True
    )
