"""Has the rules explain each blocking rank, and makes one hypothesis of their answers."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from stallwatch_agent.wire.report import RankReport
from stallwatch_server.diagnosis import profiles
from stallwatch_server.diagnosis.facts.blocking import FINALIZING, BlockingRanks
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.facts.phases import STARTUP, is_importing
from stallwatch_server.diagnosis.facts.serving import awaits_request, awaits_scheduler
from stallwatch_server.diagnosis.facts.stacks import library_calls, user_line
from stallwatch_server.diagnosis.facts.suspects import Suspect, at_prompt, is_starved_across_steps
from stallwatch_server.diagnosis.facts.wait_chain import start_of
from stallwatch_server.diagnosis.hypothesis import Cause, Explained, Hypothesis
from stallwatch_server.diagnosis.model import Evidence, Quiet, Rank, numbers_of
from stallwatch_server.diagnosis.policy.choice import choose_cause, most_suspect
from stallwatch_server.diagnosis.policy.durations import (
    FIRST_LOOK_S,
    IMPORTS_TAKE_S,
    LOOK_S,
    MARGIN,
)
from stallwatch_server.diagnosis.rank_causes import evidence_of, group_alike, numbers, summary_of
from stallwatch_server.text.words import format_duration, name_ranks

Ask = Callable[[object], Iterable[Cause]]


def blame(situation: BlockingRanks, facts: Facts, ask: Ask) -> Hypothesis | Quiet:
    thresholds, blocking, stalled_s = facts.thresholds, situation.blocking, situation.stalled_s
    is_patient = not facts.is_out_of_time
    if stalled_s < thresholds.usual_s and is_patient:
        return thresholds.usual_pause("The job has stood still", stalled_s)
    processes = [rank.report.process for rank in blocking]
    if not situation.waiting and all(each and at_prompt(each) for each in processes):
        return Quiet("The job waits at an interactive prompt, which never pages.")
    if all(awaits_request(rank, facts.job) for rank in blocking):
        return Quiet("It is a server that waits for a request, which never pages.")
    if not situation.waiting and all(map(awaits_scheduler, blocking)):
        return Quiet("The job is queued: its workers wait for the scheduler, which never pages.")
    unseen = (rank.report.quiet_s for rank in blocking if rank.report.process is None)
    if any(thresholds.notice_s <= quiet_s < FIRST_LOOK_S for quiet_s in unseen):
        first_look = "The job stands still, and the first look at its ranks is on its way."
        return Quiet(first_look, thresholds.stall_s - stalled_s)

    explained, finalizing = _explain_each(blocking, facts, ask)
    queued = _queued_for_locks(explained)
    free = [each for each in explained if each[0] not in queued]
    usual_s = {rank: _usual_left_s(rank, cause, facts) for rank, cause in free}
    unusual = [each for each in free if usual_s[each[0]] <= 0]
    if not unusual and is_patient:
        return _as_before(free, facts, max(min(usual_s.values()), thresholds.stall_s - stalled_s))
    blamed = most_suspect(unusual or free)
    groups = group_alike(blamed)
    cause = groups[0][0][1]
    lasted_s = _lasted_s(cause, blamed, explained, stalled_s)
    is_overdue = lasted_s >= thresholds.page_after(cause.outlook)
    reports = [rank.report for rank, _ in blamed]
    is_crawl = cause.kind == "gil_contention" and any(map(is_starved_across_steps, reports))
    if is_crawl and stalled_s < thresholds.stall_s:
        return Quiet("The job crawls, and a step may yet complete.", thresholds.stall_s - stalled_s)
    is_slow = cause.kind == "slow_phase" and is_patient and not is_overdue
    if is_slow and any(_imports(rank.report) for rank in blocking):
        return Quiet("The ranks are still importing.", thresholds.busy_s - lasted_s)

    named = cause.overdue if cause.overdue and is_overdue else cause
    kind = named.kind or cause.kind
    waiting = tuple(sorted({*situation.waiting, *finalizing, *numbers_of(queued)}))
    chosen = {rank for rank, _ in blamed}
    evidence = evidence_of(groups)
    evidence += evidence_of(group_alike(each for each in explained if each[0] not in chosen))
    evidence += [Evidence(finalizing, FINALIZING)] if finalizing else []
    is_glimpse = any(each and each.is_glimpse for each in processes)
    # It may be waiting for what a rank in a usual pause will bring.
    awaited_s = 0.0 if cause.self_inflicted else max(usual_s.values())
    return Hypothesis(
        kind=kind,
        ranks=numbers(blamed),
        waiting=waiting,
        summary=summary_of(groups, waiting),
        advice=named.advice,
        evidence=tuple(evidence),
        outlook=cause.outlook,
        grace_s=max(cause.grace_s, lasted_s + max(awaited_s, LOOK_S * is_glimpse)),
        lasted_s=lasted_s,
        fault_in=named.fault_in,
    )


def _usual_left_s(rank: Rank, cause: Cause, facts: Facts) -> float:
    """For how much longer it may idle, since the job has come back from this place before."""
    process = rank.report.process
    if process is None or cause.outlook == "harmless" or cause.kind == "gil_contention":
        return 0.0
    idle_s = rank.report.quiet_s - (process.worked_s or 0.0)
    is_idle = process.worked_s != process.seen_s
    return max(MARGIN * facts.usual.idle_s(rank.report) - idle_s, 0.0) if is_idle else 0.0


def _as_before(explained: list[Explained], facts: Facts, left_s: float) -> Quiet:
    rank = explained[0][0]
    where, took = (
        user_line(rank) or "the same place",
        format_duration(facts.usual.idle_s(rank.report)),
    )
    return Quiet(
        f"The job waits for {name_ranks(numbers(explained))}, at {where}. It has come back from "
        f"there after {took} before, so it pages only after twice that, or after --stall-after.",
        left_s,
    )


def _explain_each(
    blocking: list[Rank], facts: Facts, ask: Ask
) -> tuple[list[Explained], tuple[int, ...]]:
    """Return the ranks with their causes, and apart from them those that wait to shut down."""
    newest, thresholds = max(node.seen_at for node in facts.job.nodes), facts.thresholds
    suspects = {
        rank: Suspect.of(rank.report, process, newest - rank.node.seen_at, thresholds.rest_s)
        for rank in blocking
        if (process := rank.report.process) is not None and process.threads
    }
    leaving = {rank for rank, suspect in suspects.items() if suspect.awaits_other_ranks}
    leaving = leaving if len(leaving) < len(blocking) else set()

    # A phase is no excuse for waiting on a lock that no rank is left to hold.
    is_stale = len(suspects) == len(blocking) and all(map(_polls_a_marker, suspects.values()))

    def explain(rank: Rank) -> Cause:
        if suspect := suspects.get(rank):
            phase = suspect.phase
            is_long = phase is not None and phase.long and not is_stale
            if cause := choose_cause(ask(suspect), is_long, phase is STARTUP):
                grace_s = thresholds.grace(cause, rank.report, phase is not None)
                return replace(cause, grace_s=grace_s) if grace_s else cause
        return next(iter(ask(rank)))

    return [(rank, explain(rank)) for rank in blocking if rank not in leaving], numbers_of(leaving)


def _polls_a_marker(suspect: Suspect) -> bool:
    return profiles.shows("marker_lock", library_calls(suspect.main))


def _queued_for_locks(explained: list[Explained]) -> set[Rank]:
    """Find the ranks that wait for a file lock which another blocking rank holds."""
    holders = {(rank.node.id, rank.report.pid) for rank, _ in explained}
    queued = set()
    for rank, _ in explained:
        blocker = start_of(rank.report.process).blocker if rank.report.process else None
        pids = blocker.pids if blocker and blocker.kind == "file_lock" else ()
        if any(pid != rank.report.pid and (rank.node.id, pid) in holders for pid in pids):
            queued.add(rank)
    return queued if len(queued) < len(explained) else set()


def _lasted_s(
    cause: Cause, blamed: list[Explained], explained: list[Explained], stalled_s: float
) -> float:
    if cause.outlook == "working":
        return stalled_s
    if not cause.self_inflicted:
        # It may have been waiting for another rank, which worked until a moment ago.
        return min(stalled_s, *(each.lasted_s for _, each in explained))
    lasted_s = max(each.lasted_s for _, each in blamed)
    return lasted_s if cause.kind == "gil_contention" else min(lasted_s, stalled_s)


def _imports(report: RankReport) -> bool:
    is_early = not report.steps and report.age_s < IMPORTS_TAKE_S
    return is_early and report.process is not None and is_importing(report.process)
