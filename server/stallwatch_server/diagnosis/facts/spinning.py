"""Tells a loop that will not end from work, where a rank uses a core and nothing else."""

from stallwatch_agent.wire.data import Loader
from stallwatch_server.diagnosis import profiles
from stallwatch_server.diagnosis.facts.stacks import all_calls
from stallwatch_server.diagnosis.facts.suspects import Suspect
from stallwatch_server.diagnosis.facts.usual import UsualPauses
from stallwatch_server.diagnosis.hypothesis import Line
from stallwatch_server.diagnosis.policy.durations import MARGIN, SPINS_AFTER_STEPS
from stallwatch_server.diagnosis.wording import conjugate

_FEWEST_STEPS = 4
_STEPS_THAT_TELL = 16
_DATA_PER_S = 16 * 1024
_SAME_LINES = 0.75
_LINES_SHOWN = 3


def spins(suspect: Suspect, usual: UsualPauses, loaders: list[Loader]) -> bool:
    """Tell whether it has computed on the same lines for far longer than a step ever took."""
    report, process = suspect.report, suspect.process
    timing = report.data and report.data.timing
    paces = [report.step_s, timing.step_s if timing else None, *(each.batch_s for each in loaders)]
    step_s = max(filter(None, paces), default=0.0)  # Steps that were over at once have no pace.
    doubt = max(_STEPS_THAT_TELL / max(report.steps, 1), 1)  # Few steps say less of the next.
    long_s = max(doubt * SPINS_AFTER_STEPS * step_s, MARGIN * usual.lasted_s(report))
    return (
        suspect.is_busy
        and suspect.progress.last_s is None
        and not (suspect.script_ended or (suspect.phase and suspect.phase.long))
        and report.steps >= _FEWEST_STEPS
        and suspect.quiet_s >= long_s
        and process.read + process.written + process.transferred < _DATA_PER_S
        and sum(hotspot.share for hotspot in process.hotspots) >= _SAME_LINES
    )


def awaited_loaders(suspect: Suspect) -> list[Loader]:
    """List the loaders in the middle of a pass, if it asks one for a batch. A first may be slow."""
    loaders = suspect.report.data.loaders if suspect.report.data else ()
    under_way = [each for each in loaders if not each.exhausted]
    lines = {frame.where for frame in suspect.main.stack or ()}
    is_asking = profiles.shows("loader_worker", all_calls(suspect.main)) or (
        suspect.waits_for_data and any(each.site.where in lines for each in under_way)
    )
    return under_way if is_asking and all(each.batches for each in under_way) else []


def hot_lines(suspect: Suspect, who: str = "", count: int = 1) -> list[Line]:
    frames = [hotspot.frame for hotspot in suspect.process.hotspots[:_LINES_SHOWN]]
    inside = "" if frames[0].function.startswith("<") else f" in {frames[0].function}"
    first = f"{who} {conjugate(count, 'spins')}{inside}, with no I/O".strip()
    return [(first, frames[0].where), *(("also seen here", each.where) for each in frames[1:])]
