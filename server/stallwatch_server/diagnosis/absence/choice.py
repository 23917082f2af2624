"""Choosing the most specific cause for one rank."""

from dataclasses import replace

from stallwatch_agent.wire.process import Process
from stallwatch_agent.wire.report import RankReport
from stallwatch_server.diagnosis.absence.blocked import find_block
from stallwatch_server.diagnosis.absence.cause import Cause, Suspect
from stallwatch_server.diagnosis.absence.closing import find_closing
from stallwatch_server.diagnosis.absence.exit_hang import find_exit_hang
from stallwatch_server.diagnosis.absence.gil_contention import find_contention
from stallwatch_server.diagnosis.absence.input_stall import find_input_stall
from stallwatch_server.diagnosis.absence.interactive import find_person
from stallwatch_server.diagnosis.absence.phases import STARTUP, recognise_phase
from stallwatch_server.diagnosis.absence.phrases import describe_growth
from stallwatch_server.diagnosis.absence.resource_leak import find_leak
from stallwatch_server.diagnosis.absence.slow_phase import describe_work
from stallwatch_server.diagnosis.absence.trail import follow, start_of

_SEEN_AFTER_S = 5.0
_ENDLESS_NAP_S = 1800.0
_TEARDOWN_S = 45.0


def make_suspect(report: RankReport, process: Process, lag_s: float, rest_s: float) -> Suspect:
    """``lag_s`` is the age of the report; work that rests for under ``rest_s`` is still work."""
    worked_s = process.worked_s
    if report.stage == "finalizing" and worked_s is not None:
        # None of the user's code can run any more, so a core that stays busy is only polling.
        worked_s = min(worked_s, _TEARDOWN_S)
    if report.stage in ("script_ended", "finalizing") and process.wrote_s is not None:
        worked_s = max(worked_s or 0.0, process.wrote_s)
    quiet_s = report.quiet_s + lag_s
    idle_s = max(0.0, quiet_s - (worked_s or 0.0))
    if process.observed_s is not None:
        # As after a sidecar's restart, what came before was not seen and may have been work.
        idle_s = min(idle_s, process.observed_s + _SEEN_AFTER_S + quiet_s - process.seen_s)
    return Suspect(
        report,
        process,
        quiet_s,
        idle_s=idle_s,
        working=worked_s is not None and process.seen_s - worked_s < rest_s,
    )


def choose_cause(suspect: Suspect) -> Cause:
    if person := find_person(suspect):
        return person
    if suspect.script_ended:
        return _after_the_script(suspect)

    trail = follow(suspect.process, start_of(suspect.process))
    if trail[0].awaits == "stdin" and not trail[0].thread.working:
        # Whatever its other threads do meanwhile, they will not answer.
        waited_s = suspect.quiet_s - (suspect.process.main_worked_s or 0.0)
        return replace(find_block(suspect), lasted_s=waited_s)
    phase = recognise_phase(suspect)
    contention = find_contention(suspect)
    if contention and not (phase and phase.long):
        return contention
    leak = find_leak(suspect, in_known_phase=phase is not None)
    if leak and leak.patience == "stall":
        return leak

    if not suspect.working:
        idle = find_input_stall(suspect) or find_closing(suspect) or find_block(suspect)
        sleeps_for_good = phase is STARTUP and (idle.nap_s or 0.0) >= _ENDLESS_NAP_S
        if sleeps_for_good or not (phase and phase.long and idle.may_pass):
            return replace(idle, in_phase=phase is not None)
    work = describe_work(suspect, phase)
    if leak is None:
        return work
    growth = [(describe_growth(growth), None) for growth in suspect.process.growth]
    return replace(
        work, lines=(*work.lines, *growth), overdue_kind=leak.kind, overdue_advice=leak.advice
    )


def _after_the_script(suspect: Suspect) -> Cause:
    hang = find_exit_hang(suspect)
    if not suspect.working:
        return hang
    work = describe_work(suspect, recognise_phase(suspect))
    return replace(
        work,
        state="past the end of the script, and still working",
        overdue_kind=hang.kind,
        overdue_advice=hang.advice,
    )
