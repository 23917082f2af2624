"""Finds when the framework itself will give up on a wait, and so end the job."""

from dataclasses import dataclass

from stallwatch_agent.wire.ledger import Group, Wait
from stallwatch_agent.wire.report import RankReport
from stallwatch_server.diagnosis import profiles
from stallwatch_server.diagnosis.facts.cohorts import Cohort
from stallwatch_server.diagnosis.facts.exits import RankExit, exits_of
from stallwatch_server.diagnosis.facts.usual import UsualPauses
from stallwatch_server.diagnosis.facts.wait_graph import WaitGraph
from stallwatch_server.diagnosis.model import Job, Rank
from stallwatch_server.diagnosis.policy.durations import TIMED_OUT_SHARE
from stallwatch_server.diagnosis.policy.thresholds import Deadline


@dataclass(frozen=True)
class Timeout:
    """The first rank to end was ended by the framework, for having waited too long."""

    victim: RankExit
    timeout_s: float
    awaited: list[Rank]
    """Those that its wait led to. None if all had submitted their part, or waited in turn."""
    is_cycle: bool


def _timeout_s(job: Job, group: Group) -> float | None:
    return job.info.options.shutdown_after if group.pairing == "name" else group.timeout_s


def _waited_s(report: RankReport) -> float:
    """NCCL counts from the submission, though the host may have gone on since."""
    pending_s = report.device.pending_s if report.device else 0.0
    return max(report.silent_s - report.exited_s, pending_s)


def _last_waits(cohort: Cohort) -> list[Wait]:
    """An error takes a rank out of its wait, which was then for the latest of some group."""
    latest = (group for group in cohort.index.ledger.groups if group.submitted and group.recent)
    waits = [Wait(call=group.recent[-1], number=group.submitted) for group in latest]
    return list(cohort.index.main.waits) or waits


def find_timeout(job: Job, graph: WaitGraph) -> Timeout | None:
    victim = next(iter(exits_of(job)), None)
    cohort = victim and graph.cohorts.of.get(victim.rank.number)
    if not victim or not cohort:
        return None
    report, index = victim.rank.report, cohort.index
    may_have_waited = victim.manner == "struck" or victim.was_aborted_on_a_device
    for wait in _last_waits(cohort) if may_have_waited else ():
        timeout_s = _timeout_s(job, index.group_of(index.call_of(wait)))
        reached = graph.reached_from(cohort, [wait])
        awaited = [rank for c, ranks in reached.items() if not c.index.main.waits for rank in ranks]
        absent_s = (victim.at - (rank.node.seen_at - rank.report.silent_s) for rank in awaited)
        waited_s = max(absent_s, default=0.0) if report.failure else _waited_s(report)
        if timeout_s and waited_s >= TIMED_OUT_SHARE * timeout_s:
            return Timeout(victim, timeout_s, awaited, cohort in reached)
    return None


def find_deadline(
    job: Job, graph: WaitGraph, usual: UsualPauses, passed: Timeout | None
) -> Deadline | None:
    advice = profiles.fix("timeout")
    if passed:
        return Deadline(passed.timeout_s, passed.timeout_s, 0.0, advice, has_passed=True)
    absent = (rank for cohort in graph.cohorts.all if not cohort.waits for rank in cohort.ranks)
    survived_s = max((usual.lasted_s(rank.report) for rank in absent), default=0.0)
    found = []
    for cohort in graph.waiters:
        groups = (cohort.index.group_of(cohort.index.call_of(w)) for w in cohort.index.main.waits)
        if timeout_s := min(filter(None, (_timeout_s(job, g) for g in groups)), default=None):
            waited_s = max(_waited_s(rank.report) for rank in cohort.ranks)
            found.append(Deadline(timeout_s, waited_s, survived_s, advice))
    return min(found, key=lambda deadline: deadline.pages_in_s, default=None)
