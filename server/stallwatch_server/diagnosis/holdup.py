"""A job that stands still though it is not deadlocked: who is it waiting for?"""

import math
from dataclasses import replace

from stallwatch_agent.wire.backoff import LONGEST_BACKOFF_S
from stallwatch_server.diagnosis.absence.explain import explain_holdup
from stallwatch_server.diagnosis.absence.timing import Timing
from stallwatch_server.diagnosis.course import Course
from stallwatch_server.diagnosis.divergence.graphs import explain_idle_graphs
from stallwatch_server.diagnosis.divergence.sides import positions, waiting_side
from stallwatch_server.diagnosis.model import Evidence, Finding, Holdup, Job, Options, Rank
from stallwatch_server.diagnosis.node_lost import describe_lost_nodes
from stallwatch_server.diagnosis.transport_stall import find_transport_stall, works_inside
from stallwatch_server.diagnosis.waits.cohorts import Cohort, Ranks, numbers_of
from stallwatch_server.diagnosis.waits.graph import WaitGraph


def find_holdup(
    job: Job, course: Course, graph: WaitGraph, options: Options, timing: Timing
) -> Finding | None:
    if not graph.waiters:
        is_moving = any(_is_moving(graph, rank, timing) for rank in job.ranks.values())
        return None if is_moving else _explain_general_silence(job, graph, options)
    waited_s = max(rank.report.silent_s for cohort in graph.waiters for rank in cohort.ranks)
    if waited_s < min(timing.notice_s, timing.stall_s):
        return None
    held = [cohort for cohort in graph.waiters if not _only_listens(graph, cohort)]
    awaited = graph.awaited(held)
    absent = [
        rank
        for cohort, ranks in awaited.items()
        if not cohort.waits and cohort.condition not in ("gone", "lost")
        for rank in ranks
    ]
    served = [cohort for cohort in graph.waiters if not graph.closed_gates(cohort)]
    peers = _peers(graph, served)
    if any(cohort.condition == "moving" and cohort.book.main.waits for cohort in peers):
        return None  # It has only just come, however long the others have waited for it.
    absent += [rank for cohort in served for rank in cohort.ranks if works_inside(cohort, rank)]
    in_graphs = _in_graphs(graph)
    if any(cohort in served for cohort in in_graphs):
        # These may still be compiling or computing, and so hold up what they count as submitted.
        absent += [rank for cohort in in_graphs if cohort not in served for rank in cohort.ranks]
        # Until the last of them came, the others were rightly idle.
        waited_s = min(waited_s, *(rank.report.silent_s for c in in_graphs for rank in c.ranks))
    if absent:
        return _explain_absence(job, graph, absent, waited_s, options)
    if lost := [cohort for cohort in graph.cohorts.all if cohort.condition == "lost"]:
        return _explain_lost_nodes(job, course, graph, lost, timing)
    if distracted := _distracted(peers):
        return _explain_absence(job, graph, distracted, waited_s, options)
    if len(held) < len(graph.waiters):
        return None
    return find_transport_stall(job, graph, timing, _since_the_last_came(peers, course.now))


def _since_the_last_came(peers: Ranks, now: float) -> float:
    """A sender or a root may have gone on at once, while the others have yet to wake."""
    return min(
        (
            rank.report.silent_s + (now - rank.node.seen_at if rank.node.closed else 0.0)
            for ranks in peers.values()
            for rank in ranks
        ),
        default=math.inf,
    )


def _only_listens(graph: WaitGraph, cohort: Cohort) -> bool:
    """It would take a message from anyone, and some of those ranks are going about their work."""
    gates = [gate for gate in graph.closed_gates(cohort) if gate.any_of]
    return any(sender.condition == "moving" for gate in gates for sender in gate.absent)


def _peers(graph: WaitGraph, waiters: list[Cohort]) -> Ranks:
    """The members of the groups that they wait in."""
    books = (cohort.book for cohort in waiters)
    groups = (book.group_of(book.call_of(book.main.waits[0])) for book in books)
    peers: dict[Cohort, dict[Rank, None]] = {}
    for group in {group.key: group for group in groups}.values():
        for cohort, ranks in graph.cohorts.members(group)[0].items():
            peers.setdefault(cohort, {}).update(dict.fromkeys(ranks))
    return {cohort: list(ranks) for cohort, ranks in peers.items()}


def _distracted(peers: Ranks) -> list[Rank]:
    """MPI moves a rank's share of an operation only while that rank is inside some MPI call."""
    idle = (cohort for cohort in peers if cohort.condition == "settled" and not cohort.waits)
    return [rank for cohort in idle for rank in peers[cohort]]


def _explain_absence(
    job: Job, graph: WaitGraph, absent: list[Rank], waited_s: float, options: Options
) -> Finding | None:
    # A rank that still communicates, in another group or with other peers, holds nobody up.
    longest_s = max(rank.report.silent_s for rank in absent)
    absent = [rank for rank in absent if rank.report.silent_s >= min(longest_s, waited_s) / 2]
    stalled_s = min(waited_s, *(rank.report.silent_s for rank in absent))
    blamed = {rank.number for rank in absent}
    waiters = [cohort for cohort in graph.waiters if blamed.isdisjoint(cohort.numbers)]
    waiting = tuple(number for number in numbers_of(graph.waiters) if number not in blamed)
    evidence = tuple(positions(map(waiting_side, waiters)))
    finding = explain_holdup(job, Holdup(absent, waiting, evidence, stalled_s), options)
    inside = _in_graphs(graph)
    if finding and finding.kind == "blocked" and set(numbers_of(inside)).issuperset(finding.ranks):
        all_submitted = not any(map(graph.closed_gates, inside))
        return explain_idle_graphs(finding, list(map(waiting_side, inside)), all_submitted)
    return finding


def _in_graphs(graph: WaitGraph) -> list[Cohort]:
    return [c for c in graph.waiters if all(c.book.call_of(w).computes for w in c.book.main.waits)]


def _is_moving(graph: WaitGraph, rank: Rank, timing: Timing) -> bool:
    """One such rank spares a healthy job the look at all the others."""
    cohort = graph.cohorts.of.get(rank.number)
    is_recent = rank.report.quiet_s < min(timing.notice_s, timing.stall_s)
    return is_recent and cohort is not None and _runs_its_script(cohort, rank)


def _runs_its_script(cohort: Cohort, rank: Rank) -> bool:
    return rank.report.stage in ("starting", "running") and not cohort.book.is_leaving


def _explain_general_silence(job: Job, graph: WaitGraph, options: Options) -> Finding | None:
    """No rank waits for another: all are stuck at once, there is only one, or the end hangs."""
    cohorts = graph.cohorts.all
    if len(graph.cohorts.of) < len(job.ranks) or any(c.condition == "lost" for c in cohorts):
        return None
    alive = [(c, rank) for c in cohorts for rank in c.ranks if rank.report.stage != "exited"]
    running = [rank for cohort, rank in alive if _runs_its_script(cohort, rank)]
    absent = running or [rank for cohort, rank in alive if not cohort.book.main.waits]
    absent = absent or [rank for _, rank in alive]
    if not absent or any(rank.report.waiting and not rank.confirmed for rank in running):
        return None
    if not running and job.lacks_ranks:
        options = replace(options, stall_after=options.busy_after)  # The rest may still work.
    done = tuple(sorted({rank.number for _, rank in alive}.difference(r.number for r in absent)))
    evidence = (Evidence(done, "finished, waiting for all ranks to shut down"),) if done else ()
    stalled_s = min(rank.report.quiet_s for rank in absent)
    return explain_holdup(job, Holdup(absent, done, evidence, stalled_s), options)


def _explain_lost_nodes(
    job: Job, course: Course, graph: WaitGraph, lost: list[Cohort], timing: Timing
) -> Finding | None:
    nodes = {rank.node for cohort in lost for rank in cohort.ranks}
    # Time in which the server heard nobody says nothing about these nodes.
    silence_s = course.now - max(job.heard_since, *(node.seen_at for node in nodes))
    stalled_s = min(rank.report.silent_s for cohort in graph.waiters for rank in cohort.ranks)
    finding = describe_lost_nodes(job, {node.id for node in nodes}, silence_s)
    if finding is None or min(silence_s, stalled_s) < timing.notice_s:
        return None
    # After a break in all reports, a node may only be pausing between two tries.
    is_back_lately = job.heard_since > max(node.seen_at for node in nodes)
    needed_s = max(timing.stall_s, LONGEST_BACKOFF_S + 1) if is_back_lately else timing.stall_s
    return replace(
        finding,
        severity="page" if min(silence_s, stalled_s) >= needed_s else "notice",
        lasted_s=min(silence_s, stalled_s),
        evidence=(*finding.evidence, *positions(map(waiting_side, graph.waiters))),
        stalled_s=stalled_s,
    )
