"""How long the sleep lasts that a thread is in."""

import struct
import time

from stallwatch_agent.process import procfs
from stallwatch_agent.process.syscalls import Syscall

_TIMESPEC = struct.Struct("=qq")
_UNTIL_A_MOMENT = 1
_CLOCKS = (time.CLOCK_REALTIME, time.CLOCK_MONOTONIC, time.CLOCK_BOOTTIME)
_LONGEST_S = 1e6


class Naps:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._last: tuple[float, float] | None = None

    def length_of(self, call: Syscall | None) -> float | None:
        """A sleep until some moment is taken to have begun when it was first seen."""
        if call is None or not call.arguments:
            return None
        first, flags, request, _, timeout, _ = call.arguments
        if call.family == "select" and first == 0:
            length_s = self._read(timeout)
        elif call.family == "sleep" and first in _CLOCKS:
            length_s = self._read(request)
            if length_s and flags & _UNTIL_A_MOMENT:
                if self._last is None or self._last[0] != length_s:
                    self._last = length_s, length_s - time.clock_gettime(first)
                length_s = self._last[1]
        else:
            return None
        return round(min(length_s, _LONGEST_S), 1) if length_s > 0 else None

    def _read(self, address: int) -> float:
        raw = procfs.peek(self._pid, address, _TIMESPEC.size)
        seconds, nanoseconds = _TIMESPEC.unpack(raw) if len(raw) == _TIMESPEC.size else (0, 0)
        return float(seconds + nanoseconds / 1e9)
