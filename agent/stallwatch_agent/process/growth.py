"""Detects threads, memory and descriptors that keep growing."""

from bisect import bisect_left
from itertools import pairwise

from stallwatch_agent.process import procfs
from stallwatch_agent.process.counters import Counters
from stallwatch_agent.wire.process import Growth, Resource

_LEAST: dict[Resource, int] = {"threads": 8, "memory": 4 * 2**20, "descriptors": 16}
_SURELY_BYTES = 32 * 2**20
_CREEP_PER_S = 100_000
_LEAST_S = 1.5
_WINDOW_S = 300.0
_PARTS = 3


class ResourceGrowth:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._times: list[float] = []
        self._levels: list[dict[Resource, int]] = []

    def read(self, counters: Counters, _: object) -> tuple[Growth, ...]:
        """Add a sample, and return what rose in every part of the window. A jump is no leak."""
        stat, opened = counters.stat, len(procfs.numbered(f"/proc/{self._pid}/fd"))
        self._times.append(counters.at)
        self._levels.append({"threads": stat.threads, "memory": stat.memory, "descriptors": opened})
        expired = bisect_left(self._times, counters.at - _WINDOW_S)
        del self._times[:expired], self._levels[:expired]
        span = self._times[-1] - self._times[0]
        if span < _LEAST_S or len(self._times) <= _PARTS:
            return ()
        marks = [(len(self._times) - 1) * n // _PARTS for n in range(_PARTS + 1)]
        shares = [(self._times[b] - self._times[a]) / span for a, b in pairwise(marks)]
        found = []
        for resource, least in _LEAST.items():
            levels = [self._levels[mark][resource] for mark in marks]
            rise = levels[-1] - levels[0]
            if resource == "memory":  # Caches and buffers creep up in any large process.
                least = max(least, min(levels[0] // 20, _SURELY_BYTES), int(span * _CREEP_PER_S))
            parts = zip(pairwise(levels), shares, strict=True)
            if rise >= least and all(b - a >= rise * share / 4 for (a, b), share in parts):
                found.append(
                    Growth(
                        resource=resource,
                        start=levels[0],
                        now=levels[-1],
                        over_s=round(span, 1),
                        room=self._room(resource, levels[-1]),
                    )
                )
        return tuple(found)

    def _room(self, resource: Resource, used: int) -> int | None:
        if resource == "memory":
            return _free_memory(self._pid)
        label = "Max open files" if resource == "descriptors" else "Max processes"
        for line in procfs.read(f"/proc/{self._pid}/limits").splitlines():
            if line.startswith(label) and (limit := line[len(label) :].split()[0]).isdigit():
                return max(0, int(limit) - used)
        return None


def _free_memory(pid: int) -> int | None:
    """Return the least memory left on the node or in any control group above the process."""
    rooms = []
    if available := procfs.fields("/proc/meminfo").get("MemAvailable"):
        rooms.append(int(available.split()[0]) * 1024)
    group = procfs.read(f"/proc/{pid}/cgroup").partition("0::")[2].strip().rstrip("/").split("/")
    for depth in range(len(group), 0, -1):
        folder = "/sys/fs/cgroup" + "/".join(group[:depth])
        limit = procfs.read(f"{folder}/memory.max").strip()
        name, _, used = procfs.read(f"{folder}/memory.stat").partition("\n")[0].partition(" ")
        if limit.isdigit() and name == "anon":
            rooms.append(max(0, int(limit) - int(used)))
    return min(rooms, default=None)
