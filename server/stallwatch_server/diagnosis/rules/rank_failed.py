"""A rank raised, was killed or left. Launchers then end the rest, so the first to go counts."""

import signal

from stallwatch_agent.wire.ledger import Call
from stallwatch_agent.wire.report import Failure
from stallwatch_server.diagnosis import profiles
from stallwatch_server.diagnosis.facts.divergence import Divergence
from stallwatch_server.diagnosis.facts.early_exit import is_branch_alone
from stallwatch_server.diagnosis.facts.exits import manner_of, name_error, name_failure
from stallwatch_server.diagnosis.facts.failure import FirstFailure
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.facts.ledger_index import MESSAGES
from stallwatch_server.diagnosis.facts.logged import LoggedExit
from stallwatch_server.diagnosis.facts.nccl import NeverCalled
from stallwatch_server.diagnosis.facts.rank_groups import RankGroup, is_branch, positions
from stallwatch_server.diagnosis.hypothesis import Hypothesis
from stallwatch_server.diagnosis.kinds import Rule
from stallwatch_server.diagnosis.model import Abstention, Evidence, FaultIn, Rank, numbers_of
from stallwatch_server.text.words import name_ranks, sentence

RULE = Rule("a rank failed")

_STOP_TOGETHER = "stop on all ranks at once: decide on one rank, and broadcast the decision."
_SIGNAL_ADVICE = {
    -signal.SIGKILL: "look for the out-of-memory killer in `dmesg` on {host}, or in the job's log.",
    -signal.SIGSEGV: "run again with PYTHONFAULTHANDLER=1 to see the line that crashed.",
    -signal.SIGABRT: "read that rank's output: a native library says why before it aborts.",
    -signal.SIGBUS: "check that /dev/shm and the files that it maps on {host} have room.",
}


@RULE.explains(FirstFailure)
def _fell_first(found: FirstFailure, facts: Facts) -> Hypothesis:
    evidence = _evidence(found.alike)
    at = f" at {evidence.where}" if evidence.where else ""
    what, _, message = name_failure(found.first.rank.report).partition(": ")
    has_others = len(facts.job.ranks) > len(found.ranks)
    rest = ", and the other ranks cannot go on without it" if has_others else ""
    return Hypothesis(
        ranks=found.ranks,
        summary=sentence(f"{name_ranks(found.ranks)} {what}{at}{rest}.")
        + (f" The error: {message}" if message else "")
        + _name_doubt(found),
        advice=_advice(found.first.rank, has_others),
        evidence=(evidence,),
        fault_in=_fault_in(found.first.rank),
    )


@RULE.explains(Divergence, decisive=True)
def _closes_over_an_error(found: Divergence, facts: Facts) -> Hypothesis | Abstention:
    ended = (rank for group in found.groups if group.call is None for rank in group.ranks)
    errors = {r.number: r.report.device.closing_failure for r in ended if r.report.device}
    ranks = tuple(sorted(number for number, error in errors.items() if error))
    if not ranks or (error := errors[ranks[0]]) is None:
        return Abstention("no rank shuts down its groups while it handles an error")
    ranks = tuple(n for n in ranks if (own := errors[n]) and own.where == error.where)
    at = f" at {error.where}" if error.where else ""
    return Hypothesis(
        ranks=ranks,
        summary=sentence(f"{name_ranks(ranks)} raised {error.type}{at}. ")
        + "Shutting down the process group then blocked, so the error was never printed.",
        advice=profiles.fix("closes_over_an_error"),
        evidence=(
            Evidence(ranks, name_error(error), error.where),
            *positions(group for group in found.groups if group.call),
        ),
        fault_in=_fault_of(error),
    )


@RULE.explains(Divergence)
def _left_early(found: Divergence, facts: Facts) -> Hypothesis | Abstention:
    ended = [group for group in found.groups if group.call is None]
    waiting = [group for group in found.groups if group.call]
    quitters = list(filter(_has_quit, ended))
    if ended and not (quitters or any(map(_is_optional, waiting)) or _parted_before(found)):
        quitters = ended
    if not quitters:
        return Abstention("no rank has left before its collectives were done")
    ranks = [rank for group in quitters for rank in group.ranks]
    report, evidence = ranks[0].report, _evidence(ranks)
    at = f" at {evidence.where}" if evidence.where else ""
    advice = _STOP_TOGETHER
    if manner_of(report) == "asked":
        advice = "the job was told to stop, but ranks inside a collective cannot hear it. Kill it."
    elif call := _leaving_call(ranks[0]):
        advice = f"{call.op} waits for all ranks. On an error, call comm.Abort(); else {advice}"
    elif report.status is None and report.asked_status is None and not _is_closing(ranks[0]):
        advice = f"look in its output for an exception. If there is none, {advice}"
    return Hypothesis(
        ranks=evidence.ranks,
        summary=f"{sentence(name_ranks(evidence.ranks))} {_name_end(ranks[0])}{at} "
        "while the others still had collectives to do.",
        advice=advice,
        evidence=(evidence, *positions(waiting)),
        fault_in=_fault_in(ranks[0]),
    )


@RULE.explains(NeverCalled)
def _left_nccl(found: NeverCalled, facts: Facts) -> Hypothesis:
    first = facts.job.ranks[found.ranks[0]]
    return Hypothesis(
        ranks=found.ranks,
        summary=f"{sentence(name_ranks(found.ranks))} {name_failure(first.report)} "
        "while the others still had collectives to do.",
        advice=_STOP_TOGETHER,
        fault_in=_fault_in(first),
    )


@RULE.explains(LoggedExit)
def _ended_in_the_log(found: LoggedExit, facts: Facts) -> Hypothesis:
    who = name_ranks(found.ranks)
    if error := found.error:
        summary = f"{who} failed with {error.operation}. The other ranks' errors follow from that."
        advice = f"start with the error at line {error.line:,} of the log."
        if error.operation == "SIGKILL":
            advice = "look for the out-of-memory killer in that node's kernel log (dmesg)."
    elif found.ranks:
        summary = found.sign
        advice = f"read the last output of {who}: look for an error, or a loop that ends early."
    else:
        summary = "a peer was lost. The log does not say whether it ended or the network failed."
        advice = (
            "explain the output of all nodes together, and give --world-size. If every rank has "
            "only lost a peer, check the network."
        )
    return Hypothesis(ranks=found.ranks, summary=sentence(summary), advice=advice)


def _name_doubt(found: FirstFailure) -> str:
    if found.may_follow_the_unheard:
        return " Some ranks have not reported, and one of them may have failed before."
    if found.twins:
        return f" It may have begun with {name_ranks(found.twins)}, killed at about the same time."
    return ""


def _fault_of(error: Failure) -> FaultIn:
    return (
        "unknown" if profiles.shows("outside_error", f"{error.type}: {error.message}") else "code"
    )


def _fault_in(rank: Rank) -> FaultIn:
    """A signal may come from anywhere, and a native program ends with a status on any error."""
    report, manner = rank.report, manner_of(rank.report)
    if report.failure and manner == "raised":
        return _fault_of(report.failure)
    is_its_choice = manner is None or (manner == "exited" and report.framework != "nccl")
    return "code" if is_its_choice else "unknown"


def _is_closing(rank: Rank) -> bool:
    return rank.ledger is not None and rank.ledger.is_closing and rank.report.stage != "exited"


def _leaving_call(rank: Rank) -> Call | None:
    """Return the script's own call that ends its communication, if it is still inside."""
    calls = rank.ledger.calls if rank.ledger and rank.report.stage == "running" else ()
    return next((call for call in calls if call.needs == "leave"), None)


def _name_end(rank: Rank) -> str:
    if call := _leaving_call(rank):
        return f"called {call.op}"
    return "began to shut down" if _is_closing(rank) else name_failure(rank.report)


def _has_quit(group: RankGroup) -> bool:
    """Tell whether it did not get to the end of its script."""
    if group.index.is_leaving:
        return False
    return any(map(is_branch, group.path)) or any(r.report.asked_status != 0 for r in group.ranks)


def _parted_before(found: Divergence) -> bool:
    """Tell whether a call under a branch has paired with another, and so put the ranks apart."""
    return all(side.call for side in found.parting.sides) and is_branch_alone(found.parting)


def _is_optional(group: RankGroup) -> bool:
    """Tell whether other ranks can have got to their end without its call."""
    return any(map(is_branch, group.path)) or bool(group.call and group.call.needs in MESSAGES)


def _evidence(ranks: list[Rank]) -> Evidence:
    report = ranks[0].report
    call = _leaving_call(ranks[0])
    what, place = _name_end(ranks[0]), report.failure or report.exit_site or (call and call.site)
    if report.steps and len(ranks) == 1:
        what += f" (after step {report.steps:,})"
    if report.failure and report.stage != "exited":
        what += ", still alive"
    return Evidence(numbers_of(ranks), what, place.where if place else None)


def _advice(rank: Rank, has_others: bool) -> str:
    report = rank.report
    if manner_of(report) == "struck":
        opening = _SIGNAL_ADVICE[-signal.SIGABRT]
        if report.failure:
            opening = "the framework raised this in a collective."
        return (
            f"{opening} If it is a timeout or a broken connection, look first at the ranks that "
            "did not raise, then at the network."
        )
    if report.failure:
        is_alive = report.stage != "exited"
        more = profiles.fix("survives_exception", report.framework) if is_alive else ""
        rest = "; those of the other ranks only follow from it" if has_others else ""
        return f"mend this error{rest}. {more}".rstrip()
    if report.status is not None and report.status < 0:
        general = "find out what sent that signal on {host}."
        return _SIGNAL_ADVICE.get(report.status, general).replace("{host}", rank.node.host)
    return "read that rank's output for the reason."
