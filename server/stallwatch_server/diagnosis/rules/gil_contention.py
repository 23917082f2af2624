"""A rank's own threads starve its training thread."""

from collections.abc import Iterator

from stallwatch_agent.wire.process import ThreadState
from stallwatch_server.diagnosis import profiles
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.facts.peers import Peers
from stallwatch_server.diagnosis.facts.stacks import (
    helpers,
    library_calls,
    line_of,
    waits_for_handover,
)
from stallwatch_server.diagnosis.facts.suspects import Suspect, is_starved_across_steps
from stallwatch_server.diagnosis.hypothesis import Cause, Hypothesis, Line
from stallwatch_server.diagnosis.kinds import Rule
from stallwatch_server.diagnosis.model import Abstention, Evidence
from stallwatch_server.diagnosis.policy.durations import NOTICE_S, STARVED_S
from stallwatch_server.diagnosis.rank_causes import evidence_of, group_alike, numbers, summary_of
from stallwatch_server.diagnosis.wording import conjugate, name_threads

RULE = Rule("threads starve the training loop", "code")

_CRAWLS_AT, _IS_LOST_AT = 5, 10
"""How many times longer than before a step takes."""
_A_CROWD = 4
_DATA_PER_S = 16 * 1024
_RIVALS_SHOWN = 3


@RULE.explains(Suspect)
def _starves(suspect: Suspect, facts: Facts) -> Cause | Abstention:
    process, main = suspect.process, suspect.main
    rivals = [
        each for each in process.threads if (each.working or each.holds_gil) and not each.main
    ]
    if main.stack:
        rivals = [each for each in rivals if each.stack]
    if not rivals or (waits_for_handover(main) and not suspect.waits_for_data):
        return Abstention("no thread competes with the training thread")
    if profiles.wait_in(library_calls(main)):
        return Abstention("the training thread waits for work that is done elsewhere")
    if suspect.script_ended or (suspect.phase and suspect.phase.long):
        return Abstention("the rank is not training")
    if suspect.is_on_a_lock and main.wakes and any(map(_sleeps_with_the_gil, rivals)):
        lasted_s, own = suspect.idle_s, "its training thread waits for the GIL"
    elif process.starved_s >= STARVED_S:
        lasted_s, own = process.starved_s, "its training thread waits for the GIL"
    elif _is_crowded_out(suspect):
        lasted_s, own = suspect.quiet_s, "its training thread waits for work that needs the GIL"
    else:
        return Abstention("the training thread gets the GIL")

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
        state="starved of the GIL by other threads of the same process",
        lines=tuple(lines),
        advice=advice,
        lasted_s=lasted_s,
        self_inflicted=True,
        remark=facts.equal_counts,
    )


def _sleeps_with_the_gil(thread: ThreadState) -> bool:
    return thread.holds_gil and thread.blocker is not None and not _spins(thread)


def _spins(thread: ThreadState) -> bool:
    return thread.working or thread.wakes > 0


def _is_crowded_out(suspect: Suspect) -> bool:
    """Tell whether what starves is a thread that feeds the main one, which waits in a library."""
    process, main = suspect.process, suspect.main
    in_library = bool(main.stack and not main.stack[0].user and not waits_for_handover(main))
    crowd = sum(each.count for each in helpers(process) if each.working and each.wakes >= 30)
    return (
        crowd >= _A_CROWD
        and suspect.report.progress > 0
        and not main.working
        and (suspect.waits_for_data or (in_library and suspect.is_on_a_lock))
        and process.read + process.written + process.transferred < _DATA_PER_S
    )


@RULE.explains(Peers)
def _crawls(peers: Peers, facts: Facts) -> Iterator[Hypothesis]:
    """Find a job that still advances, but only as fast as a rank's own threads let it."""
    soon_s = min(NOTICE_S, facts.options.stall_after / 2)
    starved = []
    for rank in facts.job.ranks.values():
        report, process = rank.report, rank.report.process
        if process is None or report.slowdown < _CRAWLS_AT or process.starved_s < soon_s:
            continue
        if is_starved_across_steps(report) and report.stage in ("starting", "running"):
            cause = _starves(Suspect.of(report, process, 0.0, soon_s), facts)
            starved += [(rank, cause)] if isinstance(cause, Cause) else []
    if not starved or facts.lifecycle.is_over:
        return
    groups, ranks = group_alike(starved), numbers(starved)
    slowdown = max(rank.report.slowdown for rank, _ in starved)
    pace = Evidence(ranks, f"a step takes {slowdown:,.0f} times as long as it used to")
    yield Hypothesis(
        ranks=ranks,
        waiting=tuple(facts.job.ranks),
        summary=f"The job still advances, but crawls. {summary_of(groups, ())}",
        advice=groups[0][0][1].advice,
        evidence=(*evidence_of(groups), pace),
        outlook="fatal" if slowdown >= _IS_LOST_AT else "harmless",
        grace_s=facts.options.stall_after,
        lasted_s=max(cause.lasted_s for _, cause in starved),
        topic="crawl",
    )
