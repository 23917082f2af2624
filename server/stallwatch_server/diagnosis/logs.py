"""Feeds a saved log or dumps to the diagnosis, for a job of which no rank was watched."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from stallwatch_agent.wire.dumps import DumpReport
from stallwatch_agent.wire.logs import FailedAttempt, LogReport, StallWarning
from stallwatch_agent.wire.report import JobInfo
from stallwatch_server.diagnosis.engine import explain
from stallwatch_server.diagnosis.facts.divergence import Divergence
from stallwatch_server.diagnosis.facts.log_dumps import DumpedJob, least_world_size_of
from stallwatch_server.diagnosis.facts.log_errors import situation_of_errors
from stallwatch_server.diagnosis.facts.log_warnings import describe_warning, situation_of_warning
from stallwatch_server.diagnosis.facts.logged import Late, LoggedWorld, world_of
from stallwatch_server.diagnosis.hypothesis import Situation
from stallwatch_server.diagnosis.model import Finding, Job, State
from stallwatch_server.text.words import counted, name_ranks

_LINES_OF_AN_ENDING = 100
_HOROVODS_THRESHOLD_S = 60


@dataclass(frozen=True, slots=True)
class Moment:
    """A point in the log at which the picture changed."""

    line: int
    time: str | None
    repeats: int
    what: str
    finding: Finding


@dataclass(frozen=True, slots=True)
class Explanation:
    state: State
    world_size: int
    verdict: Finding | None
    history: tuple[Moment, ...]
    limits: tuple[str, ...]
    """What this log cannot tell."""


def explain_log(log: LogReport, world_size: int | None = None) -> Explanation:
    """Explain a log. ``world_size``, where given, must be at least ``least_world_size(log)``."""
    world = world_of(log, world_size)
    failures = [failure for failure in log.failures if not _follows_a_warning(failure, log)]
    history = [*_warning_moments(log, world), *(_failure_moment(f, world) for f in failures)]
    history.sort(key=lambda moment: moment.line)
    if not history:
        return Explanation("unknown", world_size or 0, None, (), log.notes)
    state: State = "failed"
    if log.warnings and history[-1].line == log.warnings[-1].line:
        last = log.warnings[-1]
        limits = list(_limits_of_warnings(last, world))
        ended = last.shutdown or any(failure.last_line > last.line for failure in log.failures)
        if not ended and log.lines - last.last_line > _LINES_OF_AN_ENDING:
            state = "unknown"
            lines = counted(log.lines - last.last_line, "line")
            limits.insert(0, f"Whether the stall cleared: {lines} follow the last warning.")
        elif not ended:
            state = "stalled"
    else:
        limits = list(_limits_of_errors(failures[-1], world))
    if log.left_out:
        limits.append(f"{counted(log.left_out, 'change')} in the middle of the log: not kept.")
    return Explanation(
        state, world.size, history[-1].finding, tuple(history), (*log.notes, *limits)
    )


def explain_dumps(report: DumpReport, world_size: int | None = None) -> Explanation:
    job = DumpedJob(report, world_size or least_world_size_of(report))
    situation, limits = job.situation(), list(report.notes)
    if job.without_dump:
        limits.append(f"What {name_ranks(job.without_dump)} did: there is no dump.")
    if not any(at.operation.stack for at in job.positions.values()) and job.positions:
        limits.append(
            "Each rank's line: JSON dumps hold no frames, nor do calls from autograd's thread."
        )
    if situation is None:
        return Explanation("unknown", job.world_size, None, (), tuple(limits))
    if isinstance(situation, Divergence):
        limits.append(
            "Why the ranks parted: a dump holds no source. One side may have had fewer batches."
        )
    if not all(dump.is_whole for dump in report.dumps):
        limits.append(
            "Whether the ranks parted even earlier: only the latest collectives are kept."
        )
    return Explanation("stalled", job.world_size, _judge(situation), (), tuple(limits))


def _follows_a_warning(failure: FailedAttempt, log: LogReport) -> bool:
    """Tell whether it is only Horovod's shutdown, which says less than the warning before it."""
    only_echoes = all(error.trouble == "lost peer" for error in failure.errors)
    return only_echoes and any(
        warning.line < failure.last_line
        and (warning.shutdown or failure.line - warning.last_line < _LINES_OF_AN_ENDING)
        for warning in log.warnings
    )


def _warning_moments(log: LogReport, world: LoggedWorld) -> Iterator[Moment]:
    stalled_s = 0.0
    tensors: set[str] = set()
    before: StallWarning | None = None
    for warning in log.warnings:
        earlier = tensors
        tensors = {name for listing in warning.listings for name in listing.tensors}
        if warning.follows_s is None or tensors.isdisjoint(earlier):
            stalled_s, before = warning.threshold_s or _HOROVODS_THRESHOLD_S, None
        else:
            stalled_s += warning.follows_s
        stalled_s += warning.span_s
        situation = situation_of_warning(warning, before, world)
        is_standing = stalled_s and not isinstance(situation, Late)
        finding = _judge(replace(situation, stalled_s=stalled_s if is_standing else None))
        before = warning
        what = describe_warning(warning) + ("; Horovod shut down" if warning.shutdown else "")
        yield Moment(warning.line, warning.time, warning.repeats, what, finding)


def _failure_moment(failure: FailedAttempt, world: LoggedWorld) -> Moment:
    what = f"the job broke off with {counted(len(failure.errors), 'error')}"
    finding = _judge(situation_of_errors(failure, world))
    if finding.ranks and failure.first_exit in finding.waiting:
        blame = f" The launcher blames rank {failure.first_exit} only because it exited first."
        finding = replace(finding, summary=finding.summary + blame)
    return Moment(failure.line, None, 1, what, finding)


def _judge(situation: Situation) -> Finding:
    """Ask the rules, and show the source's own lines as the evidence, the suspects' first."""
    finding = explain(situation, Job("", JobInfo(name=""), 0, 0, {}, [], 0.0))
    blamed, shown = set(finding.ranks), {line.where for line in situation.evidence}
    lines = sorted(situation.evidence, key=lambda line: (blamed.isdisjoint(line.ranks), line.ranks))
    if isinstance(situation, Divergence):
        lines += [line for line in finding.evidence if line.where and line.where not in shown]
    return replace(finding, evidence=tuple(lines))


def _limits_of_warnings(warning: StallWarning, world: LoggedWorld) -> Iterator[str]:
    if not world.exact:
        role = "missing" if warning.wording == "ready by tensor" else "waiting"
        yield (
            f"How many ranks there are: at least {world.size}. Any beyond are never listed, and "
            f"would be {role} too, which can change the verdict. Give --world-size."
        )
    yield "Each rank's line of code and number of batches: Horovod logs only tensor names."
    if warning.threshold_s is None:
        yield "When the stall began: the time given assumes that Horovod warns after 60 s."
    else:
        yield "When the stall began: a warning comes late, so the time given is the least."
    if warning.wording == "missing by rank":
        yield "Who belongs to a process set: all ranks are taken to share one."


def _limits_of_errors(failure: FailedAttempt, world: LoggedWorld) -> Iterator[str]:
    if any(each.ranks or each.charge == "joining" for each in failure.accusations):
        yield "What the missing ranks were doing: only their own output can show that."
        return
    if not world.exact:
        yield (
            f"How many ranks there are: at least {world.size}. Any beyond wrote no error, which "
            "would make them suspects. Give --world-size."
        )
    if world.without(error.rank for error in failure.errors if error.rank is not None):
        yield (
            "Why a rank is silent: it may be stuck, in another process group, logging elsewhere, "
            "left out of an excerpt, or ended by the launcher before its own timeout."
        )
    if any(error.group not in (None, "0") for error in failure.errors):
        yield "Who belongs to the process group that timed out: suspects outside it are innocent."
    if any(error.trouble != "mismatch" for error in failure.errors):
        yield "Where the ranks first parted: different collectives can pair silently for a while."
