"""Recognises what a rank is busy with, from the probe's word or from its stacks."""

import re
from functools import lru_cache
from typing import NamedTuple

from stallwatch_agent.wire.pause import Pause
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
_PREPARING = Phase("preparing data or a model", STARTUP.advice, long=False)
_BY_ROLE: dict[profiles.Role, Phase] = {
    "compiling": _COMPILING,
    "downloading": _DOWNLOADING,
    "checkpoint": CHECKPOINT,
    "evaluating": _EVALUATING,
    "preparing": _PREPARING,
}
_WORDS_OF_A_STEP = {
    *("train", "training", "fit", "step", "steps", "epoch", "batch", "forward", "backward"),
    *("loop", "pass", "one", "of", "and"),
}
_OPERATIONS_OF_A_START = 16
_TRAINS = re.compile(r":(\w*_)?train(_\w+)?$")
_RUNS_THE_MODEL = re.compile(r":(forward|backward)$", re.MULTILINE)


def recognise_phase(
    report: RankReport, process: Process, is_working: bool, waits_for_data: bool
) -> Phase | None:
    pause = report.pause or Pause()
    if report.phase and not pause.is_phase_of_steps and not _names_a_step(report.phase):
        named = _from_calls(f":{report.phase}")
        if named in (CHECKPOINT, _COMPILING, _DOWNLOADING):
            return named
        return Phase(f'in the phase "{report.phase}"', "If that is too slow, start at this line.")

    main = main_thread(process)
    if main.blocker is not None and main.blocker.kind == "flush":
        return CHECKPOINT
    # Frames that enclose the training loop are on every stack, and say nothing.
    calls = all_calls(main).splitlines()
    # Until a step has shown which they are, a function that says it trains is taken for one.
    trains = (depth for depth, call in enumerate(calls) if _TRAINS.search(call))
    depth = max(len(calls) - pause.enclosing, 0) if pause.enclosing else next(trains, None)
    inner = "\n".join(calls[:depth])
    phase = _from_calls(inner, bool(_RUNS_THE_MODEL.search(all_calls(main))))
    for thread in process.threads:
        if phase is None and thread.working and not thread.main:
            phase = _from_calls(all_calls(thread))
    if phase is None and is_working and process.transferred and profiles.shows("network", inner):
        phase = _DOWNLOADING
    if _is_starting(report, process, waits_for_data):
        return phase._replace(long=True) if phase else STARTUP
    return phase


def part_of_time(calls: str) -> str | None:
    """Say which part of a job's time a pause in these calls is, if not its ``other`` time."""
    phase = _from_calls(calls)
    return "checkpoint" if phase is CHECKPOINT else "evaluation" if phase is _EVALUATING else None


def _names_a_step(name: str) -> bool:
    words = set(re.findall(r"[^\W\d_]+", name.lower()))
    return bool(words) and words <= _WORDS_OF_A_STEP


def _is_starting(report: RankReport, process: Process, waits_for_data: bool) -> bool:
    """Tell whether it is before its first step. A program that counts no steps never is."""
    # A loader counts a step when it begins, and the others when it ends.
    is_first = report.step_source == "loader" and report.steps == 1 and not waits_for_data
    if (report.steps and not is_first) or report.stage in ("script_ended", "finalizing"):
        return False
    if report.framework == "nccl":  # The plugin alone counts no steps.
        return report.operations <= _OPERATIONS_OF_A_START
    if is_first or report.framework or (report.world_size > 1 and report.stage != "running"):
        return True
    return is_importing(process)


def is_importing(process: Process) -> bool:
    return "<frozen importlib." in all_calls(main_thread(process))


@lru_cache(maxsize=1024)
def _from_calls(calls: str, is_in_model: bool = False) -> Phase | None:
    """Within a model's pass, a function called "checkpoint" recomputes activations."""
    for call in calls.splitlines():
        for role, phase in _BY_ROLE.items():
            is_only_a_name = role == "checkpoint" and profiles.shows(role, call[call.rfind(":") :])
            if profiles.shows(role, call) and not (is_in_model and is_only_a_name):
                return phase
    return None
