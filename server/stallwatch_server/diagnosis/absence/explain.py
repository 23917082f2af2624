"""One finding for the ranks that hold a job up while waiting for no other rank."""

from dataclasses import replace

from stallwatch_agent.wire.report import RankReport
from stallwatch_server.diagnosis.absence.cause import Cause
from stallwatch_server.diagnosis.absence.choice import choose_cause, make_suspect
from stallwatch_server.diagnosis.absence.crawl import is_starved_across_steps
from stallwatch_server.diagnosis.absence.exit_hang import awaits_other_ranks
from stallwatch_server.diagnosis.absence.interactive import at_prompt
from stallwatch_server.diagnosis.absence.phases import is_importing
from stallwatch_server.diagnosis.absence.slow_phase import describe_lone_progress
from stallwatch_server.diagnosis.absence.timing import Timing
from stallwatch_server.diagnosis.absence.trail import start_of
from stallwatch_server.diagnosis.absence.wording import (
    Explained,
    equal_counts,
    evidence_of,
    group_alike,
    numbers,
    summary_of,
)
from stallwatch_server.diagnosis.model import Evidence, Finding, Holdup, Job, Options, Rank

_MOST_SPECIFIC_FIRST = (
    "gil_contention",
    "resource_leak",
    "input_stall",
    "blocked",
    "exit_hang",
    "slow_phase",
)
_OWN_FAULTS = ("gil_contention", "resource_leak", "exit_hang")
_FIRST_LOOK_S = 8.0
"""A quiet rank's first observation arrives within this."""
_IMPORTS_TAKE_S = 60.0


def explain_holdup(job: Job, holdup: Holdup, options: Options) -> Finding | None:
    """``None`` while the pause is nothing unusual."""
    timing = Timing.of(job, options)
    if holdup.stalled_s < min(timing.notice_s, timing.stall_s) or not holdup.absent:
        return None
    processes = [rank.report.process for rank in holdup.absent]
    if not holdup.waiting and all(each is not None and at_prompt(each) for each in processes):
        return None
    if any(_awaits_first_look(rank.report, timing) for rank in holdup.absent):
        return None
    finding = describe_holdup(job, holdup, timing)
    if finding is None or _is_a_crawl(job, finding, timing):
        return None
    if any(each and each.is_glimpse for each in processes):
        finding = replace(finding, severity="notice")
    is_routine = (finding.kind, finding.severity) == ("slow_phase", "notice")
    return None if is_routine and any(_has_just_begun(r.report) for r in holdup.absent) else finding


def _is_a_crawl(job: Job, finding: Finding, timing: Timing) -> bool:
    return (
        finding.kind == "gil_contention"
        and (finding.stalled_s or 0.0) < timing.stall_s
        and any(is_starved_across_steps(job.ranks[number].report) for number in finding.ranks)
    )


def _has_just_begun(report: RankReport) -> bool:
    is_early = not report.steps and report.age_s < _IMPORTS_TAKE_S
    return is_early and report.process is not None and is_importing(report.process)


def _awaits_first_look(report: RankReport, timing: Timing) -> bool:
    return report.process is None and timing.notice_s <= report.quiet_s < _FIRST_LOOK_S


def describe_holdup(job: Job, holdup: Holdup, timing: Timing) -> Finding | None:
    newest = max(node.seen_at for node in job.nodes)
    suspects = {
        rank: make_suspect(rank.report, process, newest - rank.node.seen_at, timing.rest_s)
        for rank in holdup.absent
        if (process := rank.report.process) is not None and process.threads
    }
    leaving = {rank for rank, suspect in suspects.items() if awaits_other_ranks(suspect)}
    if len(leaving) == len(holdup.absent):
        leaving = set()
    explained = [
        (rank, choose_cause(suspects[rank]) if rank in suspects else _unobserved(rank, timing))
        for rank in holdup.absent
        if rank not in leaving
    ]
    blamed, bystanders, queued = _share_blame(explained)
    groups = group_alike(blamed)
    first, cause = groups[0][0]

    if cause.patience == "busy":
        lasted_s = holdup.stalled_s
    elif cause.self_inflicted:
        lasted_s = max(each.lasted_s for _, each in blamed)
    else:
        # It may have been waiting for another rank, which worked until a moment ago.
        lasted_s = min(each.lasted_s for _, each in explained)
    if cause.kind != "gil_contention":
        lasted_s = min(lasted_s, holdup.stalled_s)
    overdue = lasted_s >= timing.limit(cause, first.report)
    if not overdue and holdup.stalled_s < timing.notice_s:
        return None
    if overdue:
        kind, advice = cause.overdue_kind or cause.kind, cause.overdue_advice or cause.advice
        cause = replace(cause, kind=kind, advice=advice)

    finalizing = tuple(sorted(rank.number for rank in leaving))
    waiting = tuple(sorted({*holdup.waiting, *finalizing, *numbers(queued)}))
    evidence = evidence_of(groups) + evidence_of(group_alike(queued + bystanders))
    if finalizing:
        evidence.append(Evidence(finalizing, "finished, waiting for all ranks to shut down"))
    summary = summary_of(groups, waiting)
    return Finding(
        kind=cause.kind,
        severity="page" if overdue else "notice",
        certainty="likely",
        ranks=numbers(blamed),
        waiting=waiting,
        summary=summary + (equal_counts(job) if cause.kind == "gil_contention" else ""),
        advice=cause.advice,
        evidence=(*evidence, *holdup.waiting_evidence),
        stalled_s=holdup.stalled_s,
        lasted_s=lasted_s,
        is_own_fault=cause.self_inflicted or cause.kind in _OWN_FAULTS,
    )


def _unobserved(rank: Rank, timing: Timing) -> Cause:
    if rank.report.quiet_s < timing.notice_s:
        return describe_lone_progress(rank.report.quiet_s)
    return Cause(
        kind="blocked",
        state="making no progress, and could not be observed from outside",
        lines=(("is quiet; whether it works or idles could not be seen", None),),
        advice="run `stallwatch doctor` on its node to see why it cannot be observed.",
        lasted_s=rank.report.quiet_s,
        patience="busy",
    )


def _share_blame(
    explained: list[Explained],
) -> tuple[list[Explained], list[Explained], list[Explained]]:
    """The ranks to look at, those with another cause, and those that queue behind the first."""
    holders = {(rank.node.id, rank.report.pid) for rank, _ in explained}
    free: list[Explained] = []
    queued: list[Explained] = []
    for rank, cause in explained:
        behind = any((rank.node.id, pid) in holders for pid in _lock_holders(rank))
        (queued if behind else free).append((rank, cause))
    if not free:
        free, queued = queued, []

    def precedence(cause: Cause) -> tuple[int, int]:
        # An idle rank may be polling for what a working one makes, unless its fault is its own.
        if cause.patience == "endless":
            urgency = 0
        elif cause.patience == "stall":
            urgency = 1 if cause.self_inflicted else 3
        else:
            urgency = 2
        return urgency, _MOST_SPECIFIC_FIRST.index(cause.kind)

    best = min(precedence(cause) for _, cause in free)
    blamed = [each for each in free if precedence(each[1]) == best]
    return blamed, [each for each in free if precedence(each[1]) != best], queued


def _lock_holders(rank: Rank) -> tuple[int, ...]:
    process = rank.report.process
    blocker = start_of(process).blocker if process else None
    if blocker is None or blocker.kind != "file_lock":
        return ()
    return tuple(pid for pid in blocker.pids if pid != rank.report.pid)
