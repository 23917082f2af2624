"""Reads a rank's CPU time, I/O and output, cheaply enough to do so while it is healthy."""

from typing import NamedTuple

from stallwatch_agent.process import procfs
from stallwatch_agent.process.descriptors import is_file, position
from stallwatch_agent.process.tree import descendants

_BUSY_CORES = 0.5
_BUSY_BYTES_PER_S = 2**20


class Activity(NamedTuple):
    """Totals for a process's main thread and its descendants; zero once it is gone."""

    cpu_s: float = 0.0
    """Time spent waiting for a free core counts, since a crowded node makes nobody idle."""
    read: int = 0
    written: int = 0
    output: int = 0
    """The kernel does not count per pipe or terminal, so there this is all that was written."""


def activity(pid: int) -> Activity:
    cpu_s = sum(procfs.scheduled(pid, pid))
    read = written = 0
    for member in [pid, *descendants(pid)]:
        if stat := procfs.stat(member):
            cpu_s += stat.reaped_cpu_s + (stat.cpu_s if member != pid else 0.0)
            more_read, more_written = procfs.transferred(f"/proc/{member}")
            read += more_read
            written += more_written
    to_files = all(is_file(procfs.link(f"/proc/{pid}/fd/{fd}")) for fd in (1, 2))
    output = position(pid, 1) + position(pid, 2) if to_files else written
    return Activity(cpu_s, read, written, output)


def was_idle(before: Activity, after: Activity, seconds: float) -> bool:
    """Say whether most of a pause was idle. Part work and part sleep counts, too."""
    moved = after.read - before.read + after.written - before.written
    return (
        after.cpu_s - before.cpu_s < _BUSY_CORES * seconds and moved < _BUSY_BYTES_PER_S * seconds
    )


def made_output(before: Activity, after: Activity, shared: bool = False) -> bool:
    """Say whether it wrote output. If ``shared``, another process may have written there too."""
    output, written = after.output - before.output, after.written - before.written
    # Where stdout and stderr are one file, its growth is counted twice.
    return output > 0 and (output in (written, 2 * written) if shared else written > 0)
