"""Finds the one program that a wrapper script is running."""

import signal
from collections.abc import Iterator

from stallwatch_agent.process import procfs
from stallwatch_agent.process.program import is_shell
from stallwatch_agent.process.tree import children

_FILTERS = {"tee", "cat", "grep", "sed", "awk", "gawk", "mawk", "ts", "logger"}
_WRAPPERS = {"time", "timeout", "uv", "pixi", "micromamba", "make", "flock", "tini", "nsys"}


def foreground(pid: int) -> Iterator[tuple[int, bool]]:
    """Yield its only child, and that one's, each with whether all above it merely wrap it."""
    is_wrapped = True
    while True:
        is_wrapped = is_wrapped and (is_shell(pid) or _name(pid) in _WRAPPERS)
        programs = [child for child in children(pid) if _name(child) not in _FILTERS]
        if len(programs) > 1:
            programs = [child for child in programs if not _is_in_background(child)]
        if len(programs) != 1:
            return
        pid = programs[0]
        yield pid, is_wrapped


def _name(pid: int) -> str:
    return procfs.read(f"/proc/{pid}/comm").strip()


def _is_in_background(pid: int) -> bool:
    """Say whether a script started it with ``&``, which makes it ignore Ctrl-C."""
    ignored = int(procfs.fields(f"/proc/{pid}/status").get("SigIgn", "0"), 16)
    return bool(ignored >> (signal.SIGINT - 1) & 1)
