"""Reads a process's stacks."""

import re
from functools import lru_cache

from stallwatch_agent.wire.process import Frame, Member, ThreadState
from stallwatch_server.diagnosis.model import Rank

_NO_THREAD = ThreadState(main=True)
_HANDOVER_FILES = re.compile(
    r"(queue|threading|selectors|concurrent/futures/\w+|multiprocess(ing)?/\w+)\.py:"
)


def main_thread(member: Member) -> ThreadState:
    return next((thread for thread in member.threads if thread.main), _NO_THREAD)


def helpers(member: Member) -> list[ThreadState]:
    """The Python threads other than the main one."""
    return [thread for thread in member.threads if thread.stack and not thread.main]


def user_frame(thread: ThreadState) -> Frame | None:
    return next((frame for frame in thread.stack or () if frame.user), None)


def line_of(thread: ThreadState) -> str | None:
    """The user's own line; for a program that is installed as a package, the innermost."""
    frames = thread.stack or ()
    frame = user_frame(thread) or next(
        (
            frame
            for frame in frames
            if not _HANDOVER_FILES.match(frame.where) and not frame.where.startswith("<frozen")
        ),
        None,
    )
    return frame.where if frame else None


def user_line(rank: Rank) -> str | None:
    process = rank.report.process
    frame = user_frame(main_thread(process)) if process else None
    return frame.where if frame else None


def library_calls(thread: ThreadState) -> str:
    """What the user's innermost line has called, as ``file:function`` lines to search."""
    return _spell(thread.stack or (), stop_at_user=True)


def all_calls(thread: ThreadState) -> str:
    return _spell(thread.stack or (), stop_at_user=False)


@lru_cache(maxsize=1024)
def _spell(stack: tuple[Frame, ...], stop_at_user: bool) -> str:
    lines = []
    for frame in stack:
        if frame.user and stop_at_user:
            break
        # A user's file may have any name, and only newer Pythons give a method's class.
        file = "" if frame.user else frame.where.rpartition(":")[0]
        lines.append(f"{file}:{frame.function.rpartition('.')[2]}")
    return "\n".join(lines)


def is_bystander(thread: ThreadState) -> bool:
    """It is a pool's or a loader's worker, and has nothing to do."""
    return waits_for_handover(thread) and user_frame(thread) is None


def waits_for_handover(thread: ThreadState) -> bool:
    """It waits in a queue, a pool, a join or an event, as a worker with nothing to do does."""
    if not thread.stack or "threading.py:start" in library_calls(thread):
        return False
    return _HANDOVER_FILES.match(thread.stack[0].where) is not None
