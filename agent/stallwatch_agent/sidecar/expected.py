"""Finds the ranks that are still on their way, where no launcher's variables name them.

A script that starts its own ranks runs itself again, or has multiprocessing start them. Either
way they are started in the order of their numbers.
"""

import re

from stallwatch_agent.process import procfs
from stallwatch_agent.process.program import identify_program
from stallwatch_agent.sidecar.watched import ExpectedRank, Watched


def expect_ranks(joined: list[Watched], others: list[Watched]) -> list[Watched]:
    """Mark and return those of ``others`` that the ranks in ``init`` are waiting for."""
    joining = [each for each in joined if each.stage == "joining" and each.facts.launched_as]
    has_got_going = not joining and any(each.exited_at is None for each in joined)
    places = (
        each.facts.joined_as or each.facts.launched_as for each in joined if not each.has_ended()
    )
    taken = {place[0] for place in places if place}
    for each in (*joined, *others):
        if each.expected and (
            has_got_going or each.facts.framework or each.expected.place[0] in taken
        ):
            each.expected = None
    unnamed = [each for each in others if each.exited_at is None and not each.expected]
    if unnamed and joining and (place := joining[0].facts.launched_as):
        first, (number, size) = joining[0], place
        alive = (each for each in (*joined, *others) if each.exited_at is None)
        family = [each for each in alive if each is first or _are_started_alike(first, each)]
        family.sort(key=lambda each: (each.handle.started or 0, each.handle.pid))
        for rank, each in enumerate(family, number - family.index(first)):
            # A child inherits the variables that name its parent.
            named = each.facts.launched_as
            rank = named[0] if named and named != place else rank
            is_free = 0 <= rank < size and rank not in taken
            if each in unnamed and is_free and (each.is_helper or not named):
                each.expected = ExpectedRank((rank, size), first.facts.launch)
    return [each for each in others if each.expected]


def _are_started_alike(rank: Watched, other: Watched) -> bool:
    """Say whether it is a child or a sibling that runs the same program."""
    own, theirs = procfs.stat(rank.handle.pid), procfs.stat(other.handle.pid)
    is_related = own and theirs and theirs.parent in (rank.handle.pid, own.parent)
    return bool(is_related) and _program(rank.handle.pid) == _program(other.handle.pid)


def _program(pid: int) -> str:
    arguments = procfs.read_mapped(pid, "cmdline").split("\0")
    if "-c" in arguments[:3] and arguments[-1] == "":
        return re.sub(r"\d+", "", arguments[arguments.index("-c") + 1])
    return identify_program(pid, "").command
