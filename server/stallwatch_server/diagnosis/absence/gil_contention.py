"""A rank's own threads starve its training thread."""

from stallwatch_agent.wire.process import ThreadState
from stallwatch_server.diagnosis.absence.cause import Cause, Line, Suspect
from stallwatch_server.diagnosis.absence.input_stall import waits_for_data
from stallwatch_server.diagnosis.absence.phrases import conjugate, name_threads
from stallwatch_server.diagnosis.absence.stacks import (
    helpers,
    line_of,
    main_thread,
    waits_for_handover,
)

_LEAST_S = 0.3
_A_CROWD = 4
_DATA_PER_S = 16 * 1024
_RIVALS_SHOWN = 3


def find_contention(suspect: Suspect) -> Cause | None:
    process = suspect.process
    main = main_thread(process)
    rivals = [
        each for each in process.threads if (each.working or each.holds_gil) and not each.main
    ]
    if main.stack:
        rivals = [each for each in rivals if each.stack]
    if not rivals or (waits_for_handover(main) and not waits_for_data(suspect)):
        # Waiting for threads that work is how work is shared out.
        return None
    if _on_lock(suspect) and main.wakes and any(map(_sleeps_with_the_gil, rivals)):
        lasted_s, own = suspect.idle_s, "its training thread waits for the GIL"
    elif process.starved_s >= _LEAST_S:
        lasted_s, own = process.starved_s, "its training thread waits for the GIL"
    elif _is_crowded_out(suspect):
        lasted_s, own = suspect.quiet_s, "its training thread waits for work that needs the GIL"
    else:
        return None

    rivals.sort(key=lambda thread: (-thread.count, -thread.cpu))
    lines: list[Line] = []
    for rival in rivals[:_RIVALS_SHOWN]:
        doing = "spins and takes" if _spins(rival) else "holds"
        if rival.count > 1:
            doing = "spin and take" if _spins(rival) else conjugate(rival.count, doing)
        lines.append((f"{name_threads(rival)} {doing} the GIL", line_of(rival)))
    lines.append((f"{own}, among {process.thread_count:,} threads", line_of(main)))
    if _spins(rivals[0]):
        advice = (
            "make these threads block rather than spin (Queue.get, Event.wait), end them when "
            "their epoch ends, or move their work to processes."
        )
    else:
        advice = "this call blocks without releasing the GIL. Make it in another process."
    return Cause(
        kind="gil_contention",
        state="starved of the GIL by other threads of the same process",
        lines=tuple(lines),
        advice=advice,
        lasted_s=lasted_s,
        self_inflicted=True,
    )


def _sleeps_with_the_gil(thread: ThreadState) -> bool:
    return thread.holds_gil and thread.blocker is not None and not _spins(thread)


def _spins(thread: ThreadState) -> bool:
    return thread.working or thread.wakes > 0


def _is_crowded_out(suspect: Suspect) -> bool:
    """The thread that starves is one that feeds the main thread, which waits in a library."""
    process = suspect.process
    main = main_thread(process)
    in_library = bool(main.stack and not main.stack[0].user and not waits_for_handover(main))
    crowd = sum(each.count for each in helpers(process) if each.working and each.wakes >= 30)
    return (
        crowd >= _A_CROWD
        and suspect.report.progress > 0
        and not main.working
        and (waits_for_data(suspect) or (in_library and _on_lock(suspect)))
        and process.read + process.written + process.transferred < _DATA_PER_S
    )


def _on_lock(suspect: Suspect) -> bool:
    blocker = main_thread(suspect.process).blocker
    return blocker is not None and blocker.kind == "lock"
