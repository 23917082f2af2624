"""Finds whom a job waits for when it stands still but is not deadlocked."""

import math
from dataclasses import dataclass, replace

from stallwatch_agent.wire.backoff import LONGEST_BACKOFF_S
from stallwatch_server.diagnosis.facts import fabric
from stallwatch_server.diagnosis.facts.cohorts import Cohort, Ranks
from stallwatch_server.diagnosis.facts.divergence import Divergence
from stallwatch_server.diagnosis.facts.first_divergence import cannot_pair
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.facts.nodes import silent_nodes
from stallwatch_server.diagnosis.facts.rank_groups import (
    RankGroup,
    numbers_in,
    positions,
)
from stallwatch_server.diagnosis.facts.stacks import main_thread
from stallwatch_server.diagnosis.facts.wait_graph import WaitGraph
from stallwatch_server.diagnosis.hypothesis import Hypothesis, Situation
from stallwatch_server.diagnosis.model import Abstention, Evidence, Quiet, Rank, numbers_of
from stallwatch_server.diagnosis.policy.durations import QUIET_S
from stallwatch_server.text.words import agree, name_ranks, sentence

FINALIZING = "finished, waiting for all ranks to shut down"
_FLOWING_BYTES_PER_S = 100_000
_ADVANCES = Abstention("the job advances")


@dataclass(frozen=True, kw_only=True)
class BlockingRanks(Situation):
    """Ranks that wait for no other rank, and so hold up the rest or just themselves."""

    blocking: list[Rank]
    stalled_s: float
    never_joined: bool = False


@dataclass(frozen=True)
class Holdup:
    """Blocking ranks with the cause found for them. A rule may know a better one."""

    situation: BlockingRanks
    found: Hypothesis

    def idle_in_graphs(self, graph: WaitGraph) -> list[Cohort]:
        """List the waiters inside compiled graphs, if the blocked ranks are all among them."""
        inside = _in_graphs(graph)
        numbers = {rank.number for cohort in inside for rank in cohort.ranks}
        return inside if self.found.kind == "blocked" and numbers >= {*self.found.ranks} else []


@dataclass(frozen=True, kw_only=True)
class StoppedRanks(Situation):
    stopped: list[Rank]


@dataclass(frozen=True, kw_only=True)
class NobodyMissing(Situation):
    """No rank is known to be missing from the operation, and nothing completes."""

    is_flowing: bool = False
    is_first: bool = False
    """It is every rank's first operation, or the first of a group on GPUs."""
    unseen: tuple[str, str] | None = None
    """What the evidence leaves open, and how to find out."""
    suspects: tuple[Rank, ...] = ()
    """On GPUs: the members of the operation that holds all others up."""
    has_started: bool = False
    """NCCL says that its kernel runs on every member."""
    loses_data: bool = False
    """And that data between the suspects was sent, but has not arrived."""


def find_stopped(facts: Facts) -> StoppedRanks | Abstention:
    # After a pause of the whole job, a node's word from before its end says nothing.
    ranks, resumed_at = facts.job.ranks.values(), facts.job.resumed_at
    stopped = [rank for rank in ranks if rank.report.stopped and rank.node.seen_at >= resumed_at]
    if not stopped:
        return Abstention("no rank is stopped")
    stopped_s = max(min(r.report.stopped_s, r.node.seen_at - resumed_at) for r in stopped)
    in_nccl = (r for r in ranks if r.report.nccl and r.report.waiting and not r.report.stopped)
    waiting = numbers_in(facts.waiting) or numbers_of(in_nccl)
    return StoppedRanks(
        stopped=stopped,
        waiting=waiting,
        evidence=tuple(positions(facts.waiting)),
        stalled_s=stopped_s if waiting else None,
        lasted_s=stopped_s,
        outlook="waiting" if waiting else "working",
    )


def find_blocking(facts: Facts) -> Situation | Quiet | Abstention:
    graph = facts.graph
    if not graph.waiters:
        return _find_general_silence(facts)
    waited_s = max(rank.report.silent_s for cohort in graph.waiters for rank in cohort.ranks)
    held = [cohort for cohort in graph.waiters if not _only_listens(graph, cohort)]
    absent = [
        rank
        for cohort, ranks in graph.awaited(held).items()
        if not cohort.waits and cohort.condition not in ("gone", "lost")
        for rank in ranks
    ]
    if waited_s < facts.thresholds.usual_s and not facts.is_out_of_time:
        waiting = numbers_in(facts.waiting)
        what = f"{sentence(name_ranks(waiting))} {agree(waiting, 'has', 'have')} been waiting"
        whom = f" on {name_ranks(numbers_of(absent))}" if absent else ""
        return facts.thresholds.usual_pause(what + whom, waited_s)
    served = [cohort for cohort in graph.waiters if not graph.blocked_edges(cohort)]
    peers = _peers(graph, served)
    if any(cohort.condition == "moving" and cohort.index.main.waits for cohort in peers):
        return Quiet("The rank that the others waited for has just come.")
    absent += [rank for cohort in served for rank in cohort.ranks if _works_inside(cohort, rank)]
    in_graphs = _in_graphs(graph)
    if any(cohort in served for cohort in in_graphs):
        # These may still be compiling or computing, and so hold up what they count as submitted.
        absent += [rank for cohort in in_graphs if cohort not in served for rank in cohort.ranks]
        # Until the last of them came, the others were rightly idle.
        waited_s = min(waited_s, *(rank.report.silent_s for c in in_graphs for rank in c.ranks))
    if not absent and (lost := [c for c in graph.cohorts.all if c.condition == "lost"]):
        return _find_lost_nodes(facts, lost)
    # MPI moves a rank's share of an operation only while that rank is inside some MPI call.
    idle = (cohort for cohort in peers if cohort.condition == "settled" and not cohort.waits)
    if absent := absent or [rank for cohort in idle for rank in peers[cohort]]:
        return _held_up_by(facts, absent, waited_s)
    if len(held) < len(graph.waiters):
        return Quiet("Ranks wait for a message from anyone, and others go about their work.")
    return _find_nobody_missing(facts, peers)


def _only_listens(graph: WaitGraph, cohort: Cohort) -> bool:
    """Tell whether it would take a message from anyone, and some of those ranks still move."""
    edges = [edge for edge in graph.blocked_edges(cohort) if edge.any_of]
    return any(sender.condition == "moving" for edge in edges for sender in edge.absent)


def _peers(graph: WaitGraph, waiters: list[Cohort]) -> Ranks:
    """List the members of the groups that they wait in."""
    indexes = (cohort.index for cohort in waiters)
    groups = (index.group_of(index.call_of(index.main.waits[0])) for index in indexes)
    peers: dict[Cohort, dict[Rank, None]] = {}
    for group in {group.key: group for group in groups}.values():
        for cohort, ranks in graph.cohorts.members(group)[0].items():
            peers.setdefault(cohort, {}).update(dict.fromkeys(ranks))
    return {cohort: list(ranks) for cohort, ranks in peers.items()}


def _works_inside(cohort: Cohort, rank: Rank) -> bool:
    """Tell whether its call has all that it needs, and computes. Waiting releases the GIL."""
    if _is_in_graph(cohort):
        return True
    call = cohort.index.call_of(cohort.index.main.waits[0])
    if rank.report.process is None or not call.blocking:
        return False
    main = main_thread(rank.report.process)
    is_called_back = any(f.user and f.where != call.site.where for f in (main.stack or ())[:1])
    return main.holds_gil or is_called_back


def _is_in_graph(cohort: Cohort) -> bool:
    return all(cohort.index.call_of(wait).computes for wait in cohort.index.main.waits)


def _in_graphs(graph: WaitGraph) -> list[Cohort]:
    """List the waiters that are inside a compiled graph, of whose progress nothing is seen."""
    return list(filter(_is_in_graph, graph.waiters))


def _held_up_by(facts: Facts, absent: list[Rank], waited_s: float) -> BlockingRanks:
    # A rank that still communicates, in another group or with other peers, holds nobody up.
    longest_s = max(rank.report.silent_s for rank in absent)
    absent = [rank for rank in absent if rank.report.silent_s >= min(longest_s, waited_s) / 2]
    blamed = {rank.number for rank in absent}
    return BlockingRanks(
        blocking=absent,
        waiting=tuple(number for number in numbers_in(facts.waiting) if number not in blamed),
        evidence=tuple(positions(g for g in facts.waiting if blamed.isdisjoint(g.numbers))),
        stalled_s=min(waited_s, *(rank.report.silent_s for rank in absent)),
    )


def _runs_its_script(cohort: Cohort, rank: Rank) -> bool:
    return rank.report.stage in ("starting", "running") and not cohort.index.is_leaving


def _find_general_silence(facts: Facts) -> BlockingRanks | Quiet | Abstention:
    """Look at a job in which no rank waits for another: all are stuck, or its end hangs."""
    job, cohorts, usual_s = facts.job, facts.graph.cohorts, facts.thresholds.usual_s
    quiet_s = math.inf
    for cohort in cohorts.all:
        for rank in cohort.ranks:
            if _runs_its_script(cohort, rank):
                quiet_s = min(quiet_s, rank.report.quiet_s)
                if quiet_s < min(QUIET_S, usual_s):
                    return _ADVANCES
    if quiet_s < usual_s:
        return facts.thresholds.usual_pause("No rank has made progress", quiet_s)
    if len(cohorts.of) < len(job.ranks) or any(c.condition == "lost" for c in cohorts.all):
        return Quiet("No rank waits, and those on nodes that do not report may be working.")
    alive = [(c, rank) for c in cohorts.all for rank in c.ranks if rank.report.stage != "exited"]
    running = [rank for cohort, rank in alive if _runs_its_script(cohort, rank)]
    absent = running or [rank for cohort, rank in alive if not cohort.index.main.waits]
    absent = absent or [rank for _, rank in alive]
    if not absent or any(rank.report.waiting and not rank.confirmed for rank in running):
        return Abstention("the ranks have ended, or their waits are not yet confirmed")
    done = tuple(sorted({rank.number for _, rank in alive}.difference(r.number for r in absent)))
    return BlockingRanks(
        blocking=absent,
        waiting=done,
        evidence=(Evidence(done, FINALIZING),) if done else (),
        stalled_s=min(rank.report.quiet_s for rank in absent),
        # Ranks that have not been heard of may still be working.
        outlook="working" if not running and job.lacks_ranks else None,
    )


def _find_lost_nodes(facts: Facts, lost: list[Cohort]) -> Situation:
    nodes = {rank.node for cohort in lost for rank in cohort.ranks}
    seen_at, heard_since = max(node.seen_at for node in nodes), facts.job.heard_since
    # Time in which the server heard nobody says nothing about these nodes.
    since = max(seen_at, heard_since)
    found = silent_nodes(facts, nodes, since)
    stalled_s = min(rank.report.silent_s for group in facts.waiting for rank in group.ranks)
    return replace(
        found,
        evidence=(*found.evidence, *positions(facts.waiting)),
        stalled_s=stalled_s,
        lasted_s=min(facts.now - since, stalled_s),
        # After a break in all reports, a node may only be pausing between two tries.
        grace_s=LONGEST_BACKOFF_S + 1 if heard_since > seen_at else 0.0,
    )


def _find_nobody_missing(facts: Facts, peers: Ranks) -> Situation:
    groups = facts.waiting
    ranks = [rank for group in groups for rank in group.ranks]
    # A sender or a root may have gone on at once, while the others have yet to wake.
    came_s = (
        rank.report.silent_s + (facts.now - rank.node.seen_at if rank.node.closed else 0.0)
        for members in peers.values()
        for rank in members
    )
    stalled_s = min([*came_s, *(rank.report.silent_s for rank in ranks)])
    found = NobodyMissing(
        waiting=numbers_in(groups), evidence=tuple(positions(groups)), stalled_s=stalled_s
    )
    if unseen := _unseen(facts, groups):
        return replace(found, unseen=unseen, outlook="working")
    if any(rank.report.device for rank in ranks):
        found = on_devices(facts, found, peers)
    over_tcp = (rank.report.process.transferred for rank in ranks if rank.report.process)
    if max(over_tcp, default=0) >= _FLOWING_BYTES_PER_S or fabric.is_flowing(ranks):
        return replace(found, is_flowing=True, outlook="working")
    if cannot_pair(groups):
        waiting, outlook = found.waiting, found.outlook
        return Divergence(groups=groups, waiting=waiting, stalled_s=stalled_s, outlook=outlook)
    if all(rank.report.operations == 1 for rank in ranks):
        return replace(found, is_first=True, grace_s=facts.thresholds.to_connect(ranks))
    return replace(found, is_first=all(map(_opens_a_group, groups)))


def _opens_a_group(group: RankGroup) -> bool:
    """NCCL connects when a group is first used."""
    communicator = group.call and group.index.group_of(group.call)
    return bool(communicator and communicator.on_device and communicator.submitted == 1)


def on_devices(facts: Facts, found: NobodyMissing, members: Ranks) -> NobodyMissing:
    """Submitted is not arrived: a GPU may have work before it. One that lags is the suspect."""
    waiting = [cohort for cohort in members if cohort.index.main.waits]
    served = [cohort for cohort in waiting if not facts.graph.blocked_edges(cohort)]
    suspects = tuple(rank for cohort in served or waiting for rank in members[cohort])
    survived_s = max((facts.usual.lasted_s(rank.report) for rank in suspects), default=0.0)
    return replace(
        found, suspects=suspects, outlook="queued", grace_s=facts.thresholds.as_before(survived_s)
    )


def _unseen(facts: Facts, groups: list[RankGroup]) -> tuple[str, str] | None:
    graph, job = facts.graph, facts.job
    lacks_ranks = any(edge.unwatched for c in graph.waiters for edge in graph.blocked_edges(c))
    if not groups[0].is_counted:
        if lacks_ranks:
            return (
                "The ranks wait in a collective, perhaps for ranks that were not inspected.",
                "run stallwatch inspect on the launcher, and on the job's other nodes.",
            )
        return (
            "All ranks seem to be in the same operation, and none was seen to leave it.",
            "if the job has stopped, check the network, and that the ranks pass tensors of the "
            "same name and shape.",
        )
    if lacks_ranks or any(rank.report.blind for rank in job.ranks.values()):
        return (
            "The watched ranks wait for something that is not watched, and may well be working.",
            "run `stallwatch doctor` under the same launcher to see what is not watched.",
        )
    return None
