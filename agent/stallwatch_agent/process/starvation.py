"""Measures how long a training thread has been kept from the GIL."""

from stallwatch_agent.process.counters import Counters, ProcessUsage, read_counters, usages
from stallwatch_agent.process.sampled_process import SampledProcess
from stallwatch_agent.process.syscalls import sleeping_in

_SWITCH_INTERVAL_S = 0.005
"""A thread that wants the GIL wakes this often to ask again; one that waits for a lock sleeps."""
_STARVED_SHARE = 0.6
_GAP_ALLOWED_S = 3.0
"""A starved thread still gets through to a collective or a sleep now and then."""
_HINT_EVERY_S = 1.0
_HINT_HOLDS_S = 5.0
_HINT_RESTS_S = 30.0


class StarvationHint:
    """Says, without stacks, whether a slow rank is worth observing for starvation."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._before: Counters | None = None
        self._due_at = self._holds_until = 0.0

    def holds(self, now: float, tid: int) -> bool:
        if now >= self._due_at:
            before, self._before = self._before, read_counters(self._pid, only=tid)
            self._due_at = now + _HINT_EVERY_S
            if before and self._before and self._seems_starved(before, self._before, tid):
                self._holds_until, self._due_at = now + _HINT_HOLDS_S, now + _HINT_RESTS_S
                self._before = None
        return now < self._holds_until

    def _seems_starved(self, before: Counters, after: Counters, tid: int) -> bool:
        main = usages(before, after).get(tid)
        cpu = (after.stat.cpu_s - before.stat.cpu_s) / (after.at - before.at)
        return main is not None and main.cpu < cpu / 4 and _asks_for_the_gil(main)


def _asks_for_the_gil(main: ProcessUsage) -> bool:
    return main.wakes * _SWITCH_INTERVAL_S + main.ready >= _STARVED_SHARE


class Starvation:
    def __init__(self) -> None:
        self.seconds = 0.0
        self._asleep = self._on_futex = 0
        self._since: float | None = None
        self._last = 0.0

    def poll(self, pid: int, tid: int) -> None:
        if call := sleeping_in(pid, tid):
            self._asleep += 1
            self._on_futex += call.family == "futex"

    def update(self, process: SampledProcess, began: float) -> None:
        """Close the window of polls that ``began`` at the process's previous reading."""
        now = process.counters.at
        if self._is_starved(process):
            self._since = began if self._since is None else self._since
            self._last = now
        elif self._since is not None and now - self._last > min(_GAP_ALLOWED_S, self.seconds):
            self._since = None
        self.seconds = 0.0 if self._since is None else self._last - self._since
        self._asleep = self._on_futex = 0

    def _is_starved(self, process: SampledProcess) -> bool:
        main = process.usages.get(process.main)
        if main is None or not process.program.python:
            return False
        busy = process.working_threads - {process.main}
        if process.stacks:
            holders = {tid for tid, thread in process.stacks.items() if thread.holds_gil}
            busy = (busy & process.stacks.keys()) | (holders - {process.main})
        rivals_cpu = sum(process.usages[tid].cpu for tid in busy & process.usages.keys())
        return (
            bool(busy)
            and self._on_futex >= _STARVED_SHARE * self._asleep
            and _asks_for_the_gil(main)
            and (main.polls or main.cpu < rivals_cpu / 9)
        )
