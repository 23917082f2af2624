"""Sorts a job's processes into worlds: those of ranks that were started to work together."""

import math
from collections import defaultdict

from stallwatch_server.diagnosis.model import Node, Rank

World = list[Rank]

_NODES_DIFFER_BY_S = 1.0


def born_at(rank: Rank) -> float:
    return rank.born_at


def began_at(world: World) -> float:
    return min(map(born_at, world))


def has_ended(world: World) -> bool:
    return all(rank.report.stage == "exited" for rank in world)


def follows(later: World, earlier: World) -> bool:
    """Tell whether one came after the other's end. A scheduler may keep spare workers ready."""
    if not has_ended(earlier):
        return False
    ended_at = max((r.node.seen_at - r.report.exited_s for r in earlier), default=-math.inf)
    is_replacement = any(rank.report.elastic for rank in earlier) and any(
        rank.report.framework for rank in later
    )
    return is_replacement or began_at(later) > ended_at - _NODES_DIFFER_BY_S


def is_script(rank: Rank) -> bool:
    """Tell whether it only stands for the job's command, or for the program that this runs."""
    report = rank.report
    return not report.framework and not report.launch and report.world_size == 1


def believes_it_is_alone(rank: Rank) -> bool:
    """Tell whether it has a world of one, although its launcher gave it another place."""
    return rank.report.world_size == 1 and rank.report.launched_as is not None


def program_of(world: World) -> str:
    return next((rank.report.program for rank in world if rank.report.program), "")


def without_the_left_behind(processes: list[Rank], silent: set[Node]) -> list[Rank]:
    """Drop the ranks of silent nodes that an elastic job has gone on without."""
    heard = [rank.report for rank in processes if rank.node not in silent]
    joined = [report for report in heard if report.framework and report.stage != "exited"]
    numbers = {report.rank for report in joined}
    sizes = {report.world_size for report in joined}
    return [
        rank
        for rank in processes
        if rank.node not in silent
        or not joined
        or (rank.number not in numbers and rank.report.world_size in sizes)
    ]


def find_worlds(processes: list[Rank]) -> list[World]:
    """Return the worlds, the oldest first."""
    by_launch: defaultdict[str, World] = defaultdict(list)
    for rank in processes:
        if not is_script(rank):
            by_launch[rank.report.launch].append(rank)
    worlds, doubtful = [], []
    for launched in by_launch.values():
        if any(rank.report.framework or rank.report.steps for rank in launched):
            worlds += _by_meeting(launched)
        else:
            doubtful.append(launched)
    # A launcher passes for a rank until ranks show up on its node.
    coming = [each for each in doubtful if all(follows(each, world) for world in worlds)]
    coming = [each for each in coming if not has_ended(each)] or ([] if worlds else coming)
    worlds += sorted(coming, key=lambda each: max(map(born_at, each)))[-1:]
    return sorted(worlds, key=began_at)


def _run_alone_by_mistake(joined: World) -> bool:
    """A launcher's ranks have only worlds of one, yet call collectives in every step."""
    if not all(map(believes_it_is_alone, joined)):
        return False
    return sum(0 < rank.report.steps <= rank.report.operations for rank in joined) > 1


def _by_meeting(launched: World) -> list[World]:
    """Split a launch whose ranks are there twice, and meet at different places."""
    if len({rank.report.meeting for rank in launched}) == 1:
        return [launched]
    joined = [rank for rank in launched if rank.report.framework]
    if len({rank.number for rank in joined}) == len(joined) or _run_alone_by_mistake(joined):
        return [launched]
    by_meeting: defaultdict[str, World] = defaultdict(list)
    for rank in sorted(joined, key=born_at):
        by_meeting[rank.report.meeting].append(rank)
    worlds = list(by_meeting.values())
    for rank in (each for each in launched if not each.report.framework):
        lacking = [world for world in worlds if all(r.number != rank.number for r in world)]
        (lacking or worlds)[-1].append(rank)
    return worlds
