"""No steps, but real work, or a phase that is known to be long."""

from stallwatch_agent.wire.process import Process
from stallwatch_server.diagnosis.absence.cause import Cause, Line, Suspect
from stallwatch_server.diagnosis.absence.phases import Phase
from stallwatch_server.diagnosis.absence.phrases import conjugate, format_bytes, name_member
from stallwatch_server.diagnosis.absence.stacks import line_of, main_thread
from stallwatch_server.diagnosis.absence.trail import follow, lines_of, start_of

_WORTH_A_LINE = 0.15
_ENOUGH_SAMPLES = 4
_WORTH_TELLING_PER_S = 1000
_GENERAL_ADVICE = "If that is too slow, start at the line where the time goes."


def describe_work(suspect: Suspect, phase: Phase | None) -> Cause:
    process = suspect.process
    if suspect.working:
        state = "working, not stuck" + (f": {phase.doing}" if phase else "")
        lines = _where_time_goes(process)
    else:
        state = f"{phase.doing if phase else 'in a long phase'}, which can look idle for a while"
        lines = list(lines_of(follow(process, start_of(process))))
    advice = phase.advice if phase else _GENERAL_ADVICE
    return Cause(
        kind="slow_phase",
        state=state,
        lines=tuple(lines),
        advice=f"none may be needed; this pages only after --busy-after. {advice}",
        lasted_s=suspect.quiet_s,
        patience="busy",
        overdue_advice=f"raise --busy-after if it should take this long. {advice}",
    )


def describe_lone_progress(quiet_s: float) -> Cause:
    """For a rank that is not even quiet: it goes through batches with no collective among them."""
    return Cause(
        kind="slow_phase",
        state="working, not stuck: going on without the other ranks",
        lines=(("makes progress, outside any collective", None),),
        advice="none may be needed; this pages only after --busy-after. If that is too slow, "
        "share the work among the ranks.",
        lasted_s=quiet_s,
        patience="busy",
        overdue_advice="share the work among the ranks, or raise --busy-after.",
    )


def _where_time_goes(process: Process) -> list[Line]:
    rates = _rates(process)
    lines: list[Line] = []
    for hotspot in process.hotspots:
        if lines and hotspot.share < _WORTH_A_LINE:
            break
        inside = f" > {hotspot.inside}" if hotspot.inside else ""
        is_sampled = process.samples >= _ENOUGH_SAMPLES
        what = (
            f"{hotspot.share:.0%} of {process.samples:,} samples in " if is_sampled else "seen in "
        )
        lines.append((f"{what}{hotspot.frame.function}{inside}", hotspot.frame.where))
    main_line = line_of(main_thread(process))
    busy = next((member for member in process.relatives if member.working), None)
    if busy is not None and not process.working:
        role = "lock-holding" if busy.parent is None else "child"
        rates = f"{name_member(busy, role)} {conjugate(busy.count, 'works')}: {rates}"
    shown = any(where == main_line for _, where in lines)
    return [*lines, (rates, None if shown else main_line)]


def _rates(process: Process) -> str:
    parts = [f"uses {process.cpu:.0%} of a core"]
    flows = (("reads", process.read), ("writes", process.written))
    parts += [
        f"{verb} {format_bytes(rate)}/s"
        for verb, rate in (*flows, ("transfers", process.transferred))
        if rate >= _WORTH_TELLING_PER_S
    ]
    return ", ".join(parts)
