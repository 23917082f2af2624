"""Ranks that never join, join twice, or disagree on the world."""

import math
from collections import Counter
from dataclasses import replace
from itertools import chain, islice

from stallwatch_server.diagnosis.absence.explain import explain_holdup
from stallwatch_server.diagnosis.absence.timing import Timing
from stallwatch_server.diagnosis.course import Course
from stallwatch_server.diagnosis.model import (
    Evidence,
    Finding,
    Holdup,
    Job,
    Options,
    Rank,
    Severity,
)
from stallwatch_server.diagnosis.node_lost import describe_lost_nodes, name_some
from stallwatch_server.diagnosis.rank_failed import name_failure
from stallwatch_server.text.words import agree, counted, name_ranks, sentence

_MOST_MISSING_NAMED = 65536
_MOST_LINES = 4


def _numbers(ranks: list[Rank]) -> tuple[int, ...]:
    return tuple(sorted({rank.number for rank in ranks}))


def _finding(ranks: tuple[int, ...], summary: str, advice: str, *evidence: Evidence) -> Finding:
    return Finding(
        kind="startup_stall",
        severity="page",
        certainty="likely",
        ranks=ranks,
        summary=sentence(summary),
        advice=advice,
        evidence=evidence,
    )


def find_lone_worlds(job: Job) -> Finding | None:
    """Each of the launcher's processes has made a world of its own, and trains in it."""
    if job.world_size != 1 or not job.doubles:
        return None
    reports = [rank.report for rank in (*job.ranks.values(), *job.doubles)]
    launched = [
        report.launched_as for report in reports if report.launched_as and report.operations
    ]
    if len(launched) < 2:
        return None
    # The rest may not have got that far yet.
    ranks = tuple(range(min(launched[0][1], _MOST_MISSING_NAMED)))
    finding = _finding(
        ranks,
        f"the launcher started {counted(launched[0][1], 'rank')}, but each believes that it is "
        "alone, so nothing is shared between them.",
        "start the job with the launcher that its framework was built for, and take the rank and "
        "the world size from that launcher's variables.",
        Evidence(tuple(sorted({number for number, _ in launched})), "joined as rank 0 of 1"),
    )
    return replace(finding, topic="lone worlds", fingerprint="lone worlds")


def is_starting_up(job: Job, course: Course) -> bool:
    """Ranks on a node that fell silent as they joined may long since have got through."""
    return any(
        rank.report.stage == "joining" and not rank.node.is_overdue(course.now)
        for rank in chain(job.ranks.values(), job.doubles)
    )


def find_startup_stall(
    job: Job, course: Course, options: Options, timing: Timing
) -> Finding | None:
    everyone = [*job.ranks.values(), *job.doubles]
    heard = [rank for rank in everyone if not rank.node.is_overdue(course.now)]
    joining = [rank for rank in heard if rank.report.stage == "joining"]
    # An elastic job trains on for a while before it lets a newcomer in.
    stalled_s = min(
        (rank.report.silent_s for rank in heard if rank.report.operations), default=math.inf
    )
    stalled_s = min([stalled_s, *(rank.report.quiet_s for rank in joining)])
    if not joining or stalled_s < timing.notice_s:
        return None
    if any(rank.report.elastic for rank in everyone):  # A reset waits for spare hosts.
        options = replace(options, stall_after=options.busy_after)
        timing = replace(timing, stall_s=timing.busy_s)
    severity: Severity = "page" if stalled_s >= timing.stall_s else "notice"
    if not any(rank.report.framework for rank in everyone):
        return replace(_describe_launchers(joining), severity=severity, stalled_s=stalled_s)

    numbers = _numbers(joining)
    waiting = Evidence(numbers, agree(numbers, "waits", "wait") + " for all ranks to join")
    finding = _find_conflict(job, everyone) or _find_lost_nodes(job, course)
    if finding is None:
        late = [r for r in everyone if r.report.stage not in ("joining", "exited")]
        if unjoined := [rank for rank in late if not rank.report.framework]:
            late = unjoined
        elif _missing(job):
            late = []  # They have got through, and the rest wait for the missing.
        if late:
            holdup = Holdup(late, waiting.ranks, (waiting,), stalled_s)
            return _as_startup_stall(explain_holdup(job, holdup, options))
        finding = _find_absentees(job, everyone)
        if len(joining) == job.world_size and stalled_s < timing.to_connect(joining):
            severity = "notice"
    return replace(
        finding,
        severity=severity,
        waiting=tuple(sorted(set(waiting.ranks).difference(finding.ranks))),
        evidence=(*finding.evidence, waiting),
        stalled_s=stalled_s,
    )


def _describe_launchers(launchers: list[Rank]) -> Finding:
    hosts = sorted({rank.node.host for rank in launchers})
    return _finding(
        (),
        f"no rank has started: the launcher on {name_some(hosts)} still waits for other nodes.",
        "start it on as many nodes as it was told to expect, with the same address and port, "
        "and check that they can reach that port.",
    )


def _find_lost_nodes(job: Job, course: Course) -> Finding | None:
    if not course.overdue:
        return None
    silence_s = course.now - max(node.seen_at for node in course.overdue)
    return describe_lost_nodes(job, {node.id for node in course.overdue}, silence_s)


def _as_startup_stall(finding: Finding | None) -> Finding | None:
    if finding is None or finding.kind not in ("blocked", "exit_hang"):
        return finding
    summary = f"{name_ranks(finding.ranks)} never joined the others. {finding.summary}"
    return replace(finding, kind="startup_stall", summary=sentence(summary))


def _missing(job: Job) -> tuple[int, ...]:
    missing = (number for number in range(job.world_size) if number not in job.ranks)
    return tuple(islice(missing, _MOST_MISSING_NAMED))


def _claims_on(number: int, everyone: list[Rank]) -> Evidence:
    claimants = [rank for rank in everyone if rank.number == number]
    named = (f"pid {rank.report.pid} on {rank.node.host}" for rank in claimants[:_MOST_LINES])
    return Evidence((number,), f"claimed {len(claimants)} times: by {', '.join(named)}")


def _find_conflict(job: Job, everyone: list[Rank]) -> Finding | None:
    if ranks := _numbers([rank for rank in job.doubles if rank.report.framework]):
        return _finding(
            ranks,
            f"more than one process claims to be {name_ranks(ranks)}, so the world never fills.",
            "give each process its own global rank; a local rank repeats on every node.",
            *(_claims_on(number, everyone) for number in ranks[:_MOST_LINES]),
            *([Evidence(unclaimed, "claimed by nobody")] if (unclaimed := _missing(job)) else []),
        )
    sizes = Counter(rank.report.world_size for rank in everyone if rank.report.framework)
    if len(sizes) < 2:
        return None
    (usual, most), (_, next_most) = sizes.most_common(2)
    odd = [rank for rank in everyone if rank.report.world_size != usual or most == next_most]
    return _finding(
        _numbers(odd),
        "the ranks disagree on how many they are.",
        "pass the same world size to every rank, best from the launcher's own variable.",
        *(
            Evidence(
                _numbers([rank for rank in everyone if rank.report.world_size == size]),
                f"world size {size}",
            )
            for size, _ in reversed(sizes.most_common(6))
        ),
    )


def _find_absentees(job: Job, everyone: list[Rank]) -> Finding:
    if gone := [rank for rank in everyone if rank.report.stage == "exited"]:
        ranks, what = _numbers(gone), name_failure(gone[0].report)
        return _finding(
            ranks,
            f"{name_ranks(ranks)} {what} without ever joining.",
            "let every rank that the launcher starts call the framework's init.",
            Evidence(ranks, what),
        )
    if ranks := _missing(job):
        return _finding(
            ranks,
            f"only {len(job.ranks):,} of {counted(job.world_size, 'rank')} have shown up.",
            "check that the launcher starts as many processes as the world size says, "
            "on every node.",
            Evidence(ranks, "never started, or not watched"),
        )
    return _finding(
        _numbers(everyone),
        "every rank is waiting to join, and they do not find each other.",
        "check that all ranks use the same address and port, that no firewall is in the way, "
        "and that the framework picks a network interface that all nodes share.",
    )
