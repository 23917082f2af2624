"""Recognises what a rank is busy with, from the probe's word or from its stacks."""

import re
from functools import lru_cache
from typing import NamedTuple

from stallwatch_agent.wire.process import Process
from stallwatch_agent.wire.report import RankReport
from stallwatch_server.diagnosis import profiles
from stallwatch_server.diagnosis.facts.stacks import all_calls, main_thread


class Phase(NamedTuple):
    doing: str
    advice: str
    long: bool = True
    """It can look idle for minutes and be healthy: the work is the disk's or another host's."""


CHECKPOINT = Phase(
    "saving or loading a checkpoint",
    "If that is too slow, use a local disk, or save in the background or in shards.",
)
STARTUP = Phase(
    "starting up",
    "If that is too slow, do the work at this line once, ahead of the job, and cache the result.",
)
_COMPILING = Phase(
    "compiling", "If that is too slow, keep the compiler's cache, and keep input shapes fixed."
)
_DOWNLOADING = Phase("downloading", "If that is too slow, fetch the files ahead of the job.")
_EVALUATING = Phase(
    "evaluating", "If that is too slow, share the evaluation among the ranks.", long=False
)
_PREPARING = Phase("preparing data", STARTUP.advice, long=False)
_BY_ROLE: dict[profiles.Role, Phase] = {
    "compiling": _COMPILING,
    "downloading": _DOWNLOADING,
    "checkpoint": CHECKPOINT,
    "evaluating": _EVALUATING,
    "preparing": _PREPARING,
}
_TRAINING = re.compile(r"(train(ing)?|fit|step|epoch|forward|backward|batch)([\W_\d]|$)", re.I)


def recognise_phase(
    report: RankReport, process: Process, is_working: bool, waits_for_data: bool
) -> Phase | None:
    if report.phase and not _TRAINING.match(report.phase):
        named = _from_calls(f":{report.phase}")
        if named in (CHECKPOINT, _COMPILING, _DOWNLOADING):
            return named
        return Phase(f'in the phase "{report.phase}"', "If that is too slow, start at this line.")

    main = main_thread(process)
    if main.blocker is not None and main.blocker.kind == "flush":
        return CHECKPOINT
    calls = all_calls(main)
    phase = _from_calls(calls)
    for thread in process.threads:
        if phase is None and thread.working:
            phase = _from_calls(all_calls(thread))
    if phase is None and is_working and process.transferred and profiles.shows("network", calls):
        phase = _DOWNLOADING
    if _is_starting(report, process, waits_for_data):
        return phase._replace(long=True) if phase else STARTUP
    return phase


def _is_starting(report: RankReport, process: Process, waits_for_data: bool) -> bool:
    """Tell whether it is before its first step. A program that counts no steps never is."""
    # A loader counts a step when it begins, and the others when it ends.
    is_first = report.step_source == "loader" and report.steps == 1 and not waits_for_data
    if (report.steps and not is_first) or report.stage in ("script_ended", "finalizing"):
        return False
    if is_first or report.framework or (report.world_size > 1 and report.stage != "running"):
        return True
    return is_importing(process)


def is_importing(process: Process) -> bool:
    return "<frozen importlib." in all_calls(main_thread(process))


@lru_cache(maxsize=1024)
def _from_calls(calls: str) -> Phase | None:
    shown = (role for call in calls.splitlines() for role in _BY_ROLE if profiles.shows(role, call))
    return next((_BY_ROLE[role] for role in shown), None)
