"""Fits a crowd of threads or of processes into a report, with one entry for each place."""

from collections import Counter

import msgspec

from stallwatch_agent.wire.process import MAX_RELATIVES, MAX_THREADS, Member, ThreadState

RESTLESS_WAKES = 10
"""A thread that wakes this often in a second polls, or queues for the GIL."""


def merge_threads(threads: list[ThreadState]) -> tuple[ThreadState, ...]:
    """An entry has the stack of the line that most of its threads are at."""
    crowds = Counter(map(_own_line, threads))
    merged: dict[object, ThreadState] = {}
    for thread in sorted(threads, key=lambda thread: -crowds[_own_line(thread)]):
        key = _place(thread)
        if (first := merged.get(key)) is not None:
            thread = msgspec.structs.replace(
                first,
                count=first.count + 1,
                cpu=first.cpu + thread.cpu,
                working=first.working or thread.working,
                holds_gil=first.holds_gil or thread.holds_gil,
            )
        merged[key] = thread
    ranked = sorted(merged.values(), key=_interest)[:MAX_THREADS]
    return tuple(msgspec.structs.replace(each, cpu=round(each.cpu, 2)) for each in ranked)


def merge_relatives(relatives: list[Member]) -> tuple[Member, ...]:
    """Workers that are in one place become one entry, and the rarest places are kept."""
    parents = {member.parent for member in relatives}
    merged: dict[object, Member] = {}
    for member in relatives:
        main = member.threads[0] if member.threads else None
        place = main and (main.stack, main.blocker and main.blocker.kind)
        key = (member.parent, member.command, member.state, member.status, member.working, place)
        if member.pid in parents or member.growth:
            merged[member.pid] = member
        elif (first := merged.get(key)) is not None:
            merged[key] = msgspec.structs.replace(first, count=first.count + 1)
        else:
            merged[key] = msgspec.structs.replace(member, threads=member.threads[:4])
    return tuple(sorted(merged.values(), key=lambda member: member.count)[:MAX_RELATIVES])


def _own_line(thread: ThreadState) -> str | None:
    return next((frame.where for frame in thread.stack or () if frame.user), None)


def _place(thread: ThreadState) -> object:
    """Threads at work are caught all over their loop, so they go by the function that they run."""
    if not _is_on_the_move(thread):
        return thread.main, thread.stack or thread.name, thread.blocker
    if own := [frame for frame in thread.stack or () if frame.user]:
        return thread.main, own[-1].where.rpartition(":")[0], own[-1].function
    return thread.main, thread.stack or thread.name


def _is_on_the_move(thread: ThreadState) -> bool:
    # On a crowded node the GIL's holder may wait for a core through a whole window.
    has_its_turn = thread.holds_gil and thread.blocker is None
    return thread.working or (not thread.main and (thread.wakes >= RESTLESS_WAKES or has_its_turn))


def _interest(thread: ThreadState) -> tuple[bool, ...]:
    in_user_code = any(frame.user for frame in thread.stack or ())
    wanted = (thread.main, thread.holds_gil, thread.working, in_user_code, bool(thread.stack))
    return tuple(not quality for quality in wanted)
