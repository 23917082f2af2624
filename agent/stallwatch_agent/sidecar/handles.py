"""Refers to one process, in a way that stays true when its pid is given to another."""

import contextlib
import fcntl
import os
import signal
import struct
import time

from stallwatch_agent.process import procfs

_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8
_MOST_ANCESTORS = 64


def age(at_ns: int) -> float:
    return max(time.monotonic_ns() - at_ns, 0) / 1e9


class Handle:
    def __init__(self, pid: int, alive_ns: int | None = None) -> None:
        """``alive_ns`` is a moment at which it ran. It dates one that is gone already."""
        self.pid = pid
        self._alive_ns = time.monotonic_ns() if alive_ns is None else alive_ns
        self.descriptor: int | None = None
        """Readable once the process has exited. Kernels before 5.3 have none."""
        with contextlib.suppress(OSError, OverflowError, AttributeError):
            self.descriptor = os.pidfd_open(pid)
        stat = procfs.stat(pid)
        self.started = stat.started if stat else None
        """In clock ticks since boot; ``None`` if it was gone already."""
        self._status: int | None = None

    def age_s(self) -> float:
        if not self.started:
            return age(self._alive_ns)
        return max(time.clock_gettime(time.CLOCK_BOOTTIME) - self.started / procfs.TICKS, 0)

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None

    def state(self) -> str:
        """A letter of proc(5): ``T`` is stopped, and ``X`` stands for any process that is gone."""
        stat = procfs.stat(self.pid)
        if stat is None or stat.started != self.started:
            return "X"
        if stat.state == "Z" and stat.threads <= 1:
            self._status = stat.wait_status
            return "X"
        return stat.state

    def status(self) -> int | None:
        """How it ended. Only its parent is sure to learn that, before Linux 6.15."""
        if self._status is None and self.descriptor is not None:
            info = bytearray(struct.pack("Q56x", _PIDFD_INFO_EXIT))
            with contextlib.suppress(OSError):
                fcntl.ioctl(self.descriptor, _PIDFD_GET_INFO, info)
                known, status = struct.unpack("Q52xi", info)
                if known & _PIDFD_INFO_EXIT:
                    self._status = status
        return None if self._status is None else os.waitstatus_to_exitcode(self._status)

    def send(self, number: int) -> None:
        with contextlib.suppress(OSError):
            if self.descriptor is not None:
                signal.pidfd_send_signal(self.descriptor, number)
            elif self.state() != "X":
                os.kill(self.pid, number)

    def has_thread(self, thread_id: int) -> bool:
        return self.find_thread(thread_id) is not None

    def find_thread(self, thread_id: int) -> int | None:
        """Return our id of a thread that the probe knows by this one, if it is alive."""
        if os.path.exists(procfs.task(self.pid, thread_id)):
            return thread_id
        # In a container the probe knows its threads by other numbers.
        threads = procfs.numbered(f"/proc/{self.pid}/task")
        alike = (tid for tid in threads if _own_number(procfs.task(self.pid, tid)) == thread_id)
        return next(alike, None)

    def own_number(self, tid: int) -> int:
        """Return the id by which the probe knows one of our threads."""
        return _own_number(procfs.task(self.pid, tid)) or tid

    def ancestors(self) -> frozenset[int]:
        found: list[int] = []
        pid = self.pid
        while len(found) < _MOST_ANCESTORS and (stat := procfs.stat(pid)) and stat.parent > 1:
            found.append(pid := stat.parent)
        return frozenset(found)


def _own_number(folder: str) -> int | None:
    numbers = procfs.fields(f"{folder}/status").get("NSpid", "").split()
    return int(numbers[-1]) if numbers else None


def _namespace_of(pid: int | str) -> int | None:
    try:
        return os.stat(f"/proc/{pid}/ns/pid").st_ino
    except OSError:
        return None


def _made_ns(record_name: str) -> int | None:
    digits = record_name.partition("-")[2].partition(".")[0]
    return int(digits) if digits.isdecimal() else None


def _is_younger(handle: Handle, made_ns: int | None) -> bool:
    return made_ns is None or handle.age_s() + 0.02 < age(made_ns)


def find_writer(pid: int, namespace: int | None, record_name: str) -> Handle:
    """The process that knows itself as ``pid``, as this side of its container numbers it."""
    if namespace is not None and namespace != _namespace_of("self"):
        inside = (each for each in procfs.numbered("/proc") if _namespace_of(each) == namespace)
        pid = next((each for each in inside if _own_number(f"/proc/{each}") == pid), 0)
    made_ns = _made_ns(record_name)
    handle = Handle(pid, made_ns)
    mappings = procfs.read_mapped(pid, "maps")
    # An interpreter that has shut down has let go of its record, and may hang on for ever.
    if mappings and record_name not in mappings and _is_younger(handle, made_ns):
        handle.close()
        handle.started = None  # The pid is another's by now.
    return handle
