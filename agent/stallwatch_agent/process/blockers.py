"""Finds the lock, pipe, child, socket or file behind a sleeping thread's system call."""

import os
import struct
from collections.abc import Sequence

from stallwatch_agent.process import descriptors, procfs, sockets
from stallwatch_agent.process.syscalls import Syscall
from stallwatch_agent.process.tree import children
from stallwatch_agent.wire.base import MAX_TEXT, clip
from stallwatch_agent.wire.process import MAX_PEERS, Blocker, BlockerKind

_PLAIN: dict[str, BlockerKind] = {"futex": "lock", "sleep": "sleep", "epoll": "poll"}
_POLL_ENTRY = struct.Struct("=ihh")
_POLLOUT = 4
_WAIT_FOR_PID = 1


class Blockers:
    """Resolves the calls of one process."""

    def __init__(self, pid: int, opened: dict[int, str], family: Sequence[int]) -> None:
        self._pid = pid
        self._opened = opened
        self._family = family
        self.sockets: set[int] = set()
        """The inodes of those that some thread was found waiting on."""

    def resolve(self, call: Syscall, uninterruptible: bool) -> Blocker | None:
        arguments = call.arguments
        match call.family:
            case family if family in _PLAIN:
                return Blocker(kind=_PLAIN[family])
            case "wait4" | "waitid":
                return self._child(call)
            case "lock":
                path, holders = descriptors.awaited_lock(self._pid) or ("", [])
                path = self._opened.get(_signed(arguments[0]), path) if arguments else path
                return self._on_path("file_lock", path, holders)
            case "flush":
                return self._on_path("flush", self._opened.get(arguments[0], ""))
            case "read" | "write" | "socket" if arguments:
                return self._on_descriptor(arguments[0], writing=call.family == "write")
            case "read" | "write":
                return self._on_some_pipe(writing=call.family == "write")
            case "terminal_or_socket" if self._only_terminal():
                return Blocker(kind="stdin")
            case "socket" | "terminal_or_socket":
                return self._on_some_socket()
            case "poll" | "select":
                return self._polled(call)
            case "path" | "path_at":
                return self._on_path("file", self._path_argument(call))
        return Blocker(kind="file") if uninterruptible else None

    def _child(self, call: Syscall) -> Blocker:
        awaited = 0
        if call.arguments and call.family == "wait4":
            awaited = _signed(call.arguments[0])
        elif call.arguments and call.arguments[0] == _WAIT_FOR_PID:
            awaited = _signed(call.arguments[1])
        own = children(self._pid)
        return Blocker(kind="child", pids=(awaited,) if awaited in own else tuple(own[:MAX_PEERS]))

    def _on_path(self, kind: BlockerKind, path: str, pids: Sequence[int] = ()) -> Blocker:
        mount = descriptors.mount_of(self._pid, path) if path else ""
        return Blocker(
            kind=kind,
            target=clip(path, MAX_TEXT),
            mount=clip(mount, MAX_TEXT),
            pids=tuple(pids[:MAX_PEERS]),
        )

    def _on_descriptor(self, fd: int, writing: bool) -> Blocker:
        target = self._opened.get(fd, "")
        is_input = descriptors.is_terminal(target) or (fd == 0 and not descriptors.is_file(target))
        if is_input and not writing:
            return Blocker(kind="stdin")
        if (inode := sockets.inode_of(target)) is not None:
            self.sockets.add(inode)
            return Blocker(kind="socket", target=sockets.describe(self._pid, inode))
        if target.startswith("pipe:") or descriptors.is_terminal(target):
            return Blocker(
                kind="pipe_write" if writing else "pipe_read",
                target={1: "stdout", 2: "stderr"}.get(fd, ""),
                pids=tuple(self._other_ends(target, writing)[:MAX_PEERS]),
            )
        return self._on_path("file", target) if target.startswith("/") else Blocker(kind="poll")

    def _other_ends(self, pipe: str, writing: bool) -> list[int]:
        relatives = [pid for pid in self._family if pid != self._pid]
        ends = descriptors.other_ends(pipe, not writing, relatives)
        if not ends and writing:
            # Whoever reads a job's output is usually a little older than the job.
            nearest = sorted(procfs.numbered("/proc"), key=lambda pid: abs(pid - self._pid))
            ends = descriptors.other_ends(pipe, False, nearest[1:64])
        return ends

    def _on_some_pipe(self, writing: bool) -> Blocker:
        """Guess the pipe without the call's arguments. It is known only if no other would fit."""
        fitting = {
            target: fd
            for fd, target in self._opened.items()
            if target.startswith("pipe:") and descriptors.is_writable(self._pid, fd) == writing
        }
        if len(fitting) == 1:
            return self._on_descriptor(fitting.popitem()[1], writing)
        ends = {pid for pipe in list(fitting)[:8] for pid in self._other_ends(pipe, writing)}
        return Blocker(
            kind="pipe_write" if writing else "pipe_read", pids=tuple(sorted(ends)[:MAX_PEERS])
        )

    def _socket_descriptors(self) -> list[int]:
        return [fd for fd, target in self._opened.items() if sockets.inode_of(target)]

    def _only_terminal(self) -> bool:
        return descriptors.is_terminal(self._opened.get(0, "")) and not self._socket_descriptors()

    def _on_some_socket(self) -> Blocker:
        candidates = self._socket_descriptors()
        if len(candidates) == 1:
            return self._on_descriptor(candidates[0], writing=False)
        self.sockets.update(sockets.inode_of(self._opened[fd]) or 0 for fd in candidates)
        return Blocker(kind="socket")

    def _polled(self, call: Syscall) -> Blocker:
        if not call.arguments:
            return Blocker(kind="poll")
        if call.family == "poll":
            address, count = call.arguments[:2]
            entries = procfs.peek(self._pid, address, min(count, 64) * _POLL_ENTRY.size)
            entries = entries[: len(entries) - len(entries) % _POLL_ENTRY.size]
            watched = [(fd, bool(on & _POLLOUT)) for fd, on, _ in _POLL_ENTRY.iter_unpack(entries)]
        else:
            count, address = min(_signed(call.arguments[0]), 1024), call.arguments[1]
            bits = procfs.peek(self._pid, address, (count + 7) // 8) if address else b""
            mask = int.from_bytes(bits, "little")
            watched = [(fd, False) for fd in range(count) if mask >> fd & 1]
        if count == 0:
            return Blocker(kind="sleep")
        found = [self._on_descriptor(fd, writing) for fd, writing in watched[:4] if fd >= 0]
        if found and len({blocker.kind for blocker in found}) == 1:
            return found[0]
        return Blocker(kind="poll")

    def _path_argument(self, call: Syscall) -> str:
        if not call.arguments:
            return ""
        address = call.arguments[call.family == "path_at"]
        path = procfs.peek(self._pid, address, MAX_TEXT).partition(b"\0")[0]
        if not path:
            return ""
        return os.path.join(procfs.link(f"/proc/{self._pid}/cwd"), os.fsdecode(path))


def _signed(value: int) -> int:
    """Read a C ``int`` from the register that held it."""
    value &= 0xFFFFFFFF
    return value - (1 << 32) if value >> 31 else value
