"""Reads a process's counters, and computes its threads' usage between two readings."""

import time
from collections.abc import Collection
from typing import NamedTuple

from stallwatch_agent.process import descriptors, procfs

_MAX_THREADS = 2048
_POLL_CPU_S = 0.0004
"""A loop that only wakes, looks and sleeps again spends less than this on a round."""
_SURELY_BUSY = 0.4


class ThreadCounters(NamedTuple):
    name: str = ""
    ran_s: float = 0.0
    ready_s: float = 0.0
    sleeps: int = 0
    preemptions: int = 0
    read: int = 0
    written: int = 0
    state: str = ""


class Counters(NamedTuple):
    at: float
    stat: procfs.Stat
    threads: dict[int, ThreadCounters]
    read: int
    written: int
    opened: dict[int, str]


class ProcessUsage(NamedTuple):
    """What one thread used, per second."""

    cpu: float
    ready: float
    wakes: float
    read: float
    written: float

    @property
    def demand(self) -> float:
        """The share of a core that it would use on a node with cores to spare."""
        return min(1.0, self.cpu / max(1.0 - self.ready, 0.01))

    @property
    def polls(self) -> bool:
        return self.cpu < self.wakes * _POLL_CPU_S


def read_counters(pid: int, only: int | None = None) -> Counters | None:
    """Read those of all threads, or ``only`` of one."""
    stat = procfs.stat(pid)
    if stat is None:
        return None
    at = time.monotonic()
    read, written = procfs.transferred(f"/proc/{pid}")
    tids = [only] if only else procfs.numbered(f"/proc/{pid}/task")[:_MAX_THREADS]
    threads = {tid: counters for tid in {pid, *tids} if (counters := _read_thread(pid, tid))}
    return Counters(at, stat, threads, read, written, {} if only else descriptors.targets(pid))


def _read_thread(pid: int, tid: int) -> ThreadCounters | None:
    folder = procfs.task(pid, tid)
    status = procfs.fields(f"{folder}/status")
    if not status:
        return None
    return ThreadCounters(
        status.get("Name", ""),
        *procfs.scheduled(pid, tid),
        int(status.get("voluntary_ctxt_switches", 0)),
        int(status.get("nonvoluntary_ctxt_switches", 0)),
        *procfs.transferred(folder),
        status.get("State", "")[:1],
    )


def usages(before: Counters, after: Counters) -> dict[int, ProcessUsage]:
    seconds = max(after.at - before.at, 1e-3)
    found = {}
    for tid, now in after.threads.items():
        then = before.threads.get(tid, ThreadCounters())
        changes = (
            now.ran_s - then.ran_s,
            now.ready_s - then.ready_s,
            now.sleeps - then.sleeps,
            now.read - then.read,
            now.written - then.written,
        )
        if now.state == then.state == "R" and not any(changes):
            # It got no core at all, and the kernel books that wait only when it ends.
            found[tid] = ProcessUsage(0.01, 1.0, 0.0, 0.0, 0.0)
        else:
            found[tid] = ProcessUsage(*(max(change, 0) / seconds for change in changes))
    return found


def departed_usage(
    before: Counters, after: Counters, living: Collection[ProcessUsage]
) -> ProcessUsage:
    """Return the usage of the threads and children that ended between the two readings."""
    seconds = max(after.at - before.at, 1e-3)
    cpu_s = after.stat.cpu_s + after.stat.reaped_cpu_s
    cpu_s -= before.stat.cpu_s + before.stat.reaped_cpu_s + 3 / procfs.TICKS
    return ProcessUsage(
        max(0.0, cpu_s / seconds - sum(usage.cpu for usage in living)),
        0.0,
        0.0,
        max(0.0, (after.read - before.read) / seconds - sum(usage.read for usage in living)),
        max(0.0, (after.written - before.written) / seconds - sum(e.written for e in living)),
    )


def computes(threads: Collection[ProcessUsage], least: float) -> bool:
    """Say whether threads together use ``least`` of a core for more than polling."""
    return (
        sum(usage.demand for usage in threads if not usage.polls) >= least
        or sum(usage.demand for usage in threads) >= _SURELY_BUSY
    )
