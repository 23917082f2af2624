"""Reads what a process has open. Files are never touched, since their server may be what hangs."""

import os
import re
import time
from collections.abc import Iterable

from stallwatch._layout import RECORD_SUFFIX
from stallwatch_agent.process import procfs

_MAX_LISTED = 4096
_SEARCH_S = 0.25
_ESCAPE = re.compile(r"\\([0-7]{3})")


def targets(pid: int) -> dict[int, str]:
    """Return each descriptor's path, or a name such as ``pipe:[81]``."""
    numbers = procfs.numbered(f"/proc/{pid}/fd")[:_MAX_LISTED]
    return {fd: target for fd in numbers if (target := procfs.link(f"/proc/{pid}/fd/{fd}"))}


def is_file(target: str) -> bool:
    if target.startswith("/dev/shm/"):
        return not target.endswith((" (deleted)", RECORD_SUFFIX))
    return target.startswith("/") and not target.startswith(("/dev/", "/proc/", "/sys/", "/memfd:"))


def is_terminal(target: str) -> bool:
    return target.startswith(("/dev/pts/", "/dev/tty", "/dev/console"))


def position(pid: int, fd: int) -> int:
    return int(procfs.fields(f"/proc/{pid}/fdinfo/{fd}").get("pos", 0))


def is_writable(pid: int, fd: int) -> bool:
    flags = procfs.fields(f"/proc/{pid}/fdinfo/{fd}").get("flags", "0")
    return int(flags, 8) & os.O_ACCMODE != os.O_RDONLY


def mount_of(pid: int, path: str) -> str:
    """Name the mount that holds a path, as in ``/data (nfs4)``."""
    best, kind = "", ""
    for line in procfs.read(f"/proc/{pid}/mounts").splitlines():
        _, point, system, *_ = line.split(" ")
        point = _ESCAPE.sub(lambda code: chr(int(code[1], 8)), point)
        if len(point) >= len(best) and f"{path}/".startswith(point.rstrip("/") + "/"):
            best, kind = point, system
    return f"{best} ({kind})" if best else ""


def other_ends(pipe: str, writers: bool, candidates: Iterable[int]) -> list[int]:
    """Find which of the candidates have a pipe open for writing, or for reading."""
    deadline = time.monotonic() + _SEARCH_S
    found = []
    for pid in candidates:
        if time.monotonic() > deadline:
            break
        ends = (fd for fd, target in targets(pid).items() if target == pipe)
        if any(is_writable(pid, fd) == writers for fd in ends):
            found.append(pid)
    return found


def awaited_lock(pid: int) -> tuple[str, list[int]] | None:
    """Find the file whose lock a process queues for, and who holds it."""
    holders: dict[str, list[int]] = {}
    wanted = None
    for line in procfs.read("/proc/locks").splitlines():
        *head, owner, file, _, _ = line.split()
        if "->" not in head:
            holders.setdefault(file, []).append(int(owner))
        elif int(owner) == pid:
            wanted = file
    if wanted is None:
        return None
    inode = wanted.rpartition(":")[2]
    paths = (
        target
        for fd, target in targets(pid).items()
        if is_file(target) and procfs.fields(f"/proc/{pid}/fdinfo/{fd}").get("ino") == inode
    )
    return next(paths, ""), [holder for holder in holders.get(wanted, []) if holder > 0]
