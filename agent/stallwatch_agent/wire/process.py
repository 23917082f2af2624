"""What a process looks like from outside."""

from stallwatch_agent.wire.base import Count, Name, Struct, Text


class Frame(Struct, frozen=True, kw_only=True):
    where: Text
    """``train.py:58``"""
    function: Name
    user: bool = False
    """In the user's own code rather than a library's."""


class ThreadState(Struct, frozen=True, kw_only=True):
    name: Name = ""
    main: bool = False
    stack: tuple[Frame, ...] | None = None
    """Innermost frame first."""


class Process(Struct, frozen=True, kw_only=True):
    pid: Count
    threads: tuple[ThreadState, ...] = ()
