"""Reads how much output a process has written, cheaply enough to do so while it is healthy."""

from typing import NamedTuple

from stallwatch_agent.process import procfs
from stallwatch_agent.process.descriptors import is_file, position
from stallwatch_agent.process.tree import descendants


class Activity(NamedTuple):
    """Totals for a process and its descendants; zero once it is gone."""

    written: int = 0
    output: int = 0
    """The kernel does not count per pipe or terminal, so there this is all that was written."""


def activity(pid: int) -> Activity:
    written = sum(procfs.transferred(f"/proc/{member}")[1] for member in [pid, *descendants(pid)])
    to_files = all(is_file(procfs.link(f"/proc/{pid}/fd/{fd}")) for fd in (1, 2))
    return Activity(written, position(pid, 1) + position(pid, 2) if to_files else written)


def made_output(before: Activity, after: Activity, shared: bool = False) -> bool:
    """Say whether it wrote output. If ``shared``, another process may have written there too."""
    output, written = after.output - before.output, after.written - before.written
    # Where stdout and stderr are one file, its growth is counted twice.
    return output > 0 and (output in (written, 2 * written) if shared else written > 0)
