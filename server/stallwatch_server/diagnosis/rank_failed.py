"""A rank raised, was killed or left. Launchers then end the rest, so the first to go counts."""

import signal
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from stallwatch_agent.wire.report import RankReport
from stallwatch_server.diagnosis.model import Evidence, Finding, Job, Rank
from stallwatch_server.text.words import name_ranks, sentence

_POLITE = (-signal.SIGHUP, -signal.SIGINT, -signal.SIGTERM)
_CRASHES = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGFPE, -signal.SIGILL)
_NODES_DIFFER_BY_S = 0.3
_EXITS_OVERLAP_S = 0.2
_REPORTS_LAG_BY_S = 2.0
_LONGEST_MESSAGE = 240
_SIGNAL_ADVICE = {
    -signal.SIGKILL: "look for the out-of-memory killer in `dmesg` on {host}, or in the job's log.",
    -signal.SIGSEGV: "run again with PYTHONFAULTHANDLER=1 to see the line that crashed.",
    -signal.SIGABRT: "read that rank's output: a native library says why before it aborts.",
    -signal.SIGBUS: "check that /dev/shm and the files that it maps on {host} have room.",
}

Manner = Literal["raised", "killed", "exited", "asked", "struck"]
"""``asked`` to stop by a person or a scheduler; ``struck`` by the framework, in an operation."""


@dataclass(frozen=True, slots=True)
class Casualty:
    rank: Rank
    manner: Manner
    at: float
    """On the server's clock."""

    @property
    def may_be_cleared_up(self) -> bool:
        """It ended as a launcher ends the rest after another rank's fault."""
        return self.rank.report.status in (None, -signal.SIGKILL, *_POLITE)

    @property
    def looks_cleared_up(self) -> bool:
        """And it has left no error or exit of its own."""
        return self.manner in ("killed", "asked") and self.may_be_cleared_up

    @property
    def was_waiting(self) -> bool:
        """A rank that falls inside an operation is more likely a victim than the cause."""
        return self.rank.report.waiting


def casualties_of(job: Job) -> list[Casualty]:
    """Earliest first."""
    found = []
    for rank in job.ranks.values():
        report = rank.report
        if (
            report.failure or report.status or report.asked_status or report.stage == "exited"
        ) and (manner := _manner(report)):
            if report.failure:
                age_s = report.failure.age_s
            else:
                age_s = report.silent_s if report.asked_status else report.exited_s
            found.append(Casualty(rank, manner, rank.node.seen_at - max(age_s, report.exited_s)))
    return sorted(found, key=lambda casualty: (casualty.at, *_signs_of_a_bystander(casualty)))


def _signs_of_a_bystander(casualty: Casualty) -> tuple[bool, int]:
    return casualty.was_waiting, casualty.rank.report.operations


def _manner(report: RankReport) -> Manner | None:
    if report.failure:
        if report.failure.type == "KeyboardInterrupt":
            return "asked"
        return "struck" if report.failure.in_collective else "raised"
    if report.asked_status is not None:
        if report.asked_status - 128 in (-status for status in _POLITE):
            return "asked"
        return "exited" if report.asked_status else None
    if report.status in _POLITE:
        return "asked"
    if report.status == -signal.SIGABRT and report.waiting:
        return "struck"
    if report.status is None or report.status < 0:
        return "killed"
    return "exited" if report.status else None


def _ended_alike(one: Casualty, other: Casualty) -> bool:
    """A launcher kills the rest within less than the reports' own delays."""
    statuses = {one.rank.report.status, other.rank.report.status}
    is_killed = one.manner == other.manner == "killed" and statuses <= {None, -signal.SIGKILL}
    return is_killed and abs(one.at - other.at) < _REPORTS_LAG_BY_S


def _has_twin(first: Casualty, casualties: list[Casualty]) -> bool:
    """Another rank may just as well have been the first."""

    def is_twin(other: Casualty) -> bool:
        if other.rank.node is first.rank.node:
            return other.at < first.at
        return other.was_waiting <= first.was_waiting

    return any(is_twin(each) and _ended_alike(each, first) for each in casualties)


def _may_have_brought_down(later: Casualty, first: Casualty) -> bool:
    """``later`` ended of itself, and ``first`` as a launcher's victims do."""
    if later.manner not in ("killed", "exited") or later.rank.report.asked_status is not None:
        return False
    if not first.looks_cleared_up or later.may_be_cleared_up or later.was_waiting:
        return False
    # A library's thread may abort or exit when a peer dies, so that alone is not enough.
    return first.was_waiting or later.rank.report.status in _CRASHES


def _first_on_node(casualties: list[Casualty]) -> Casualty:
    """A launcher hears a rank's files close, and may finish off the rest before that is gone."""
    first = casualties[0]
    for each in casualties:
        if each.at - first.at < _EXITS_OVERLAP_S and _may_have_brought_down(each, first):
            return each
    awaited = [each for each in casualties if not each.was_waiting]
    if len(awaited) == 1 and _ended_alike(awaited[0], first):
        return awaited[0] if awaited[0].at - first.at < _EXITS_OVERLAP_S else first
    return first


def first_to_fall(casualties: list[Casualty]) -> Casualty | None:
    """A near tie goes to the better evidence."""
    own = [casualty for casualty in casualties if casualty.manner != "struck"]
    by_node: defaultdict[str, list[Casualty]] = defaultdict(list)
    for casualty in own:
        by_node[casualty.rank.node.id].append(casualty)
    near = [
        each
        for each in map(_first_on_node, by_node.values())
        if each.at - own[0].at < _NODES_DIFFER_BY_S or _ended_alike(each, own[0])
    ]

    def doubt(casualty: Casualty) -> tuple[object, ...]:
        return casualty.looks_cleared_up, *_signs_of_a_bystander(casualty), casualty.at

    return min(near, key=doubt, default=None)


def name_failure(report: RankReport) -> str:
    if failure := report.failure:
        if failure.type == "Abort":
            return "aborted the job"
        message = " ".join(failure.message.split())
        if len(message) > _LONGEST_MESSAGE:
            message = message[: _LONGEST_MESSAGE - 3] + "..."
        return f"raised {failure.type}" + (f": {message}" if message else "")
    status = report.status if report.asked_status is None else report.asked_status
    if status is None:
        return "died" if report.stage == "exited" else "left its script"
    if status >= 0:
        return f"exited with status {status}"
    known = -status in set(signal.Signals)
    return f"died of {signal.Signals(-status).name if known else f'signal {-status}'}"


def _where(report: RankReport) -> str | None:
    place = report.failure or report.exit_site
    return place.where if place else None


def _evidence(ranks: list[Rank]) -> Evidence:
    report = ranks[0].report
    what = name_failure(report)
    if report.steps and len(ranks) == 1:
        what += f" (after step {report.steps:,})"
    if report.failure and report.stage != "exited":
        what += ", still alive"
    return Evidence(tuple(sorted(rank.number for rank in ranks)), what, _where(report))


def _advice(rank: Rank) -> str:
    report = rank.report
    if report.failure:
        advice = "mend this error; those of the other ranks only follow from it."
        if report.stage != "exited" and "mpi4py" in (report.framework or ""):
            advice += " Under `python -m mpi4py`, one rank's exception ends the whole job."
        return advice
    if report.status is not None and report.status < 0:
        general = "find out what sent that signal on {host}."
        return _SIGNAL_ADVICE.get(report.status, general).replace("{host}", rank.node.host)
    return "read that rank's output for the reason."


def describe_failure(job: Job, first: Casualty, casualties: list[Casualty]) -> Finding:
    def cause(rank: Rank) -> object:
        failure = rank.report.failure
        return (failure.type, failure.where) if failure else rank

    alike = [each.rank for each in casualties if cause(each.rank) == cause(first.rank)]
    ranks = [first.rank, *(rank for rank in alike if rank is not first.rank)]
    evidence = _evidence(ranks)
    others = tuple(sorted(job.ranks.keys() - evidence.ranks))
    at = f" at {evidence.where}" if evidence.where else ""
    what, _, message = name_failure(first.rank.report).partition(": ")
    rest = ", and the other ranks cannot go on without it" if others else ""
    may_follow_the_unheard = job.lacks_ranks and first.manner == "killed" and first.was_waiting
    is_doubtful = may_follow_the_unheard or _has_twin(first, casualties)
    return Finding(
        kind="rank_failed",
        # An error on every rank is a plain crash, and the job's own traceback says it all.
        severity="page" if len(ranks) < job.world_size else "notice",
        certainty="likely" if is_doubtful else "proven",
        ranks=evidence.ranks,
        waiting=others,
        summary=sentence(f"{name_ranks(evidence.ranks)} {what}{at}{rest}.")
        + (f" The error: {message}" if message else ""),
        advice=_advice(first.rank),
        evidence=(evidence,),
        is_own_fault=first.manner in ("raised", "exited", "asked"),
    )


def describe_early_exit(ranks: list[Rank]) -> Finding:
    evidence = _evidence(ranks)
    at = f" at {evidence.where}" if evidence.where else ""
    advice = "stop on all ranks at once: decide on one rank, and broadcast the decision."
    if _manner(ranks[0].report) == "asked":
        advice = "the job was told to stop, but ranks inside a collective cannot hear it. Kill it."
    return Finding(
        kind="rank_failed",
        severity="page",
        certainty="proven",
        ranks=evidence.ranks,
        summary=sentence(
            f"{name_ranks(evidence.ranks)} {name_failure(ranks[0].report)}{at} "
            "while the others still had collectives to do."
        ),
        advice=advice,
        evidence=(evidence,),
        is_own_fault=_manner(ranks[0].report) != "killed",
    )
