"""Measures the sleep that a process's main thread is in."""

import struct
import time

from stallwatch_agent.process import procfs
from stallwatch_agent.process.counters import Counters
from stallwatch_agent.process.syscalls import Syscall

_TIMESPEC = struct.Struct("=qq")
_TIMER_ABSTIME = 1
_CLOCKS = (time.CLOCK_REALTIME, time.CLOCK_MONOTONIC, time.CLOCK_BOOTTIME)
_LONGEST_S = 1e6


class SleepLength:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._deadline = self._length_s = 0.0

    def read(self, _: Counters, call: Syscall | None) -> float | None:
        """Return its seconds. One with a deadline is taken to have begun when it was first seen."""
        if call is None or not call.arguments:
            return None
        first, flags, request, _rest, timeout, _mask = call.arguments
        length_s = 0.0
        if call.family == "select" and first == 0:
            length_s = self._seconds_at(timeout)
        elif call.family == "sleep" and first in _CLOCKS:
            length_s = self._seconds_at(request)
            if length_s and flags & _TIMER_ABSTIME:
                if self._deadline != length_s:
                    self._deadline, self._length_s = length_s, length_s - time.clock_gettime(first)
                length_s = self._length_s
        return round(min(length_s, _LONGEST_S), 1) if length_s > 0 else None

    def _seconds_at(self, address: int) -> float:
        raw = procfs.peek(self._pid, address, _TIMESPEC.size)
        seconds, nanoseconds = _TIMESPEC.unpack(raw) if len(raw) == _TIMESPEC.size else (0, 0)
        return float(seconds + nanoseconds / 1e9)
