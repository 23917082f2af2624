"""Threads, memory or descriptors keep growing while no step completes."""

from stallwatch_agent.wire.process import Growth, Member
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.facts.stacks import helpers, line_of, main_thread, user_frame
from stallwatch_server.diagnosis.facts.suspects import Suspect
from stallwatch_server.diagnosis.hypothesis import Cause, Line
from stallwatch_server.diagnosis.kinds import Rule
from stallwatch_server.diagnosis.model import Abstention
from stallwatch_server.diagnosis.policy.durations import RUNS_OUT_SOON_S
from stallwatch_server.diagnosis.wording import describe_growth, name_member, name_threads
from stallwatch_server.text.words import format_duration

RULE = Rule("a resource leak", "code")

_COMPUTING_CORES = 0.2
_READING_PER_S = 16 * 1024
_ADVICE = {
    "memory": "bound the queue or the buffer that is being filled, and check that the loop which "
    "fills it can end.",
    "threads": "reuse a pool of threads, or join each one before starting the next.",
    "descriptors": "close each file or socket after use, also where the attempt fails.",
}


@RULE.explains(Suspect)
def _leaks(suspect: Suspect, facts: Facts) -> Cause | Abstention:
    process, in_known_phase = suspect.process, suspect.phase is not None
    growing = [
        (growth, member)
        for member in (process, *process.relatives)
        if member is process or member.parent is not None
        for growth in member.growth
    ]
    if not growing or suspect.script_ended:
        return Abstention("nothing keeps growing")
    # Threads bring memory with them, so they are the better explanation.
    growth, member = min(growing, key=lambda found: found[0].resource == "memory")
    left_s = _time_left(growth)
    running_out = left_s is not None and left_s < RUNS_OUT_SOON_S
    could_be_work = suspect.is_busy and _could_be_work(suspect, growth, member)
    excused = in_known_phase or could_be_work or bool(suspect.progress.advances)

    what = describe_growth(growth)
    if member is not process:
        what = f"{name_member(member, 'child')}: {what}"
    if left_s is not None and left_s < 24 * 3600:
        what += f"; at this rate it runs out in {format_duration(left_s)}"
    lines: list[Line] = [(what, _source(suspect, growth, member))]
    crowd = max(helpers(member), key=lambda thread: thread.count, default=None)
    if growth.resource == "threads" and crowd is not None and crowd.count > 1:
        lines.append((f"has {name_threads(crowd)}", line_of(crowd)))
    return Cause(
        state=f"making no progress, and taking ever more {growth.resource}",
        lines=tuple(lines),
        advice=_ADVICE[growth.resource],
        lasted_s=suspect.quiet_s,
        # Honest work grows too.
        outlook="working" if excused and (in_known_phase or not running_out) else "idle",
        self_inflicted=True,
    )


def _time_left(growth: Growth) -> float | None:
    if growth.room is None or growth.now <= growth.start:
        return None
    return growth.room * growth.over_s / (growth.now - growth.start)


def _could_be_work(suspect: Suspect, growth: Growth, member: Member) -> bool:
    process, report = suspect.process, suspect.report
    main = main_thread(member)
    reads = process.read + process.transferred >= _READING_PER_S
    if main.working and (main.cpu >= _COMPUTING_CORES or main.blocker is None or reads):
        return True
    if growth.resource != "memory":
        return growth.now < 2 * growth.start
    per_s = (growth.now - growth.start) / max(growth.over_s, 1.0)
    loads_data = process.read + process.transferred >= per_s / 20
    has_run = report.steps > 0 or report.progress > 0
    return loads_data or not has_run or growth.now < 1.5 * growth.start


def _source(suspect: Suspect, growth: Growth, member: Member) -> str | None:
    if growth.resource == "threads":
        return line_of(main_thread(member))
    if suspect.process.hotspots:
        return suspect.process.hotspots[0].frame.where
    awake = [each for each in member.threads if each.wakes and user_frame(each)]
    return line_of(max(awake, key=lambda each: (each.cpu, each.wakes), default=main_thread(member)))
