"""Ranks that never join, join twice, or disagree on the world."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from stallwatch_server.diagnosis.facts.blocking import Holdup
from stallwatch_server.diagnosis.facts.exits import name_failure
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.facts.joining import Joining
from stallwatch_server.diagnosis.facts.logged import JoinTimeout
from stallwatch_server.diagnosis.facts.peers import Peers
from stallwatch_server.diagnosis.hypothesis import Hypothesis
from stallwatch_server.diagnosis.kinds import Rule
from stallwatch_server.diagnosis.model import Abstention, Evidence, Job, Rank, numbers_of
from stallwatch_server.text.words import counted, name_hosts, name_ranks, sentence

RULE = Rule("a start-up fault")

_MOST_MISSING_NAMED = 65536
_MOST_LINES = 4


def _found(ranks: tuple[int, ...], summary: str, advice: str, *evidence: Evidence) -> Hypothesis:
    return Hypothesis(ranks=ranks, summary=sentence(summary), advice=advice, evidence=evidence)


@RULE.explains(Joining)
def _world_never_fills(found: Joining, facts: Facts) -> Hypothesis:
    everyone = [*facts.job.ranks.values(), *facts.job.doubles]
    if any(rank.report.framework for rank in everyone):
        return _find_conflict(facts.job, everyone) or _find_absentees(facts.job, everyone)
    hosts = name_hosts(sorted({rank.node.host for rank in found.joining}))
    return _found(
        (),
        f"no rank has started: the launcher on {hosts} still waits for other nodes.",
        "start it on as many nodes as it was told to expect, with the same address and port, "
        "and check that they can reach that port.",
    )


@RULE.explains(Holdup)
def _never_joined(holdup: Holdup, facts: Facts) -> Hypothesis | Abstention:
    found = holdup.found
    if not holdup.situation.never_joined or found.kind not in ("blocked", "exit_hang"):
        return Abstention("no idle rank is late to join")
    summary = f"{sentence(name_ranks(found.ranks))} never joined the others. {found.summary}"
    return replace(found, summary=summary)


@RULE.explains(JoinTimeout)
def _timed_out(found: JoinTimeout, facts: Facts) -> Hypothesis:
    return _found(
        found.ranks,
        found.sign,
        "check that every node started, with the same world size, address and port.",
    )


@RULE.explains(Peers)
def _lone_worlds(peers: Peers, facts: Facts) -> Iterator[Hypothesis]:
    """Find processes of one launcher that have each made a world of their own, and train in it."""
    job = facts.job
    if job.world_size != 1 or not job.doubles:
        return
    reports = [rank.report for rank in (*job.ranks.values(), *job.doubles)]
    launched = [
        report.launched_as for report in reports if report.launched_as and report.operations
    ]
    if len(launched) < 2:
        return
    # The rest may not have got that far yet.
    ranks = tuple(range(min(launched[0][1], _MOST_MISSING_NAMED)))
    found = _found(
        ranks,
        f"the launcher started {counted(launched[0][1], 'rank')}, but each believes that it is "
        "alone, so nothing is shared between them.",
        "start the job with the launcher that its framework was built for, and take the rank and "
        "the world size from that launcher's variables.",
        Evidence(tuple(sorted({number for number, _ in launched})), "joined as rank 0 of 1"),
    )
    yield replace(found, outlook="fatal", topic="lone worlds", fingerprint="lone worlds")


def _missing(job: Job) -> tuple[int, ...]:
    missing = (number for number in range(job.world_size) if number not in job.ranks)
    return tuple(islice(missing, _MOST_MISSING_NAMED))


def _claims_on(number: int, everyone: list[Rank]) -> Evidence:
    claimants = [rank for rank in everyone if rank.number == number]
    named = (f"pid {rank.report.pid} on {rank.node.host}" for rank in claimants[:_MOST_LINES])
    return Evidence((number,), f"claimed {len(claimants)} times: by {', '.join(named)}")


def _find_conflict(job: Job, everyone: list[Rank]) -> Hypothesis | None:
    if ranks := numbers_of(rank for rank in job.doubles if rank.report.framework):
        return _found(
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
    return _found(
        numbers_of(odd),
        "the ranks disagree on how many they are.",
        "pass the same world size to every rank, best from the launcher's own variable.",
        *(
            Evidence(
                numbers_of(rank for rank in everyone if rank.report.world_size == size),
                f"world size {size}",
            )
            for size, _ in reversed(sizes.most_common(6))
        ),
    )


def _find_absentees(job: Job, everyone: list[Rank]) -> Hypothesis:
    if gone := [rank for rank in everyone if rank.report.stage == "exited"]:
        ranks, what = numbers_of(gone), name_failure(gone[0].report)
        return _found(
            ranks,
            f"{name_ranks(ranks)} {what} without ever joining.",
            "let every rank that the launcher starts call the framework's init.",
            Evidence(ranks, what),
        )
    if ranks := _missing(job):
        return _found(
            ranks,
            f"only {len(job.ranks):,} of {counted(job.world_size, 'rank')} have shown up.",
            "check that the launcher starts as many processes as the world size says, "
            "on every node.",
            Evidence(ranks, "never started, or not watched"),
        )
    return _found(
        numbers_of(everyone),
        "every rank is waiting to join, and they do not find each other.",
        "check that all ranks use the same address and port, that no firewall is in the way, "
        "and that the framework picks a network interface that all nodes share.",
    )
