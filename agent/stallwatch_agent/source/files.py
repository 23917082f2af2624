"""Reads a process's source files as that process sees them, also inside a container."""

import os
import stat
import threading
import time
from concurrent.futures import Future, wait
from functools import lru_cache

from stallwatch_agent.process import procfs
from stallwatch_agent.process.guard import log_error
from stallwatch_agent.source.syntax import Block, blocks_of, parse

_LARGEST_FILE = 2_000_000
_READ_AWAITED_S = 0.5
_MOST_LINKS = 40
_FILES_KEPT = 256

_reading: dict[tuple[int, str], Future[bytes]] = {}
"""Those that have outlasted their time."""


class NotYet(Exception):
    """The file system is slow. Ask again later."""


class SourceFiles:
    def __init__(self, pid: int | None = None) -> None:
        self.pid = pid or os.getpid()
        self._since = time.time()
        self._kept: dict[str, tuple[bytes, list[Block]]] = {}

    def read(self, path: str) -> bytes:
        """Return a file, empty if it is unreadable or newer than the code that runs.

        Raises ``NotYet`` rather than hang on a mount.
        """
        if path == "<string>":
            arguments = procfs.read_mapped(self.pid, "cmdline").split("\0")
            return arguments[arguments.index("-c") + 1].encode() if "-c" in arguments[:-1] else b""
        key = self.pid, path
        if key not in _reading and all(each.done() for each in _reading.values()):
            future: Future[bytes] = Future()
            try:
                task = future, *key, self._since
                threading.Thread(target=_read_into, args=task, daemon=True).start()
                _reading[key] = future
                wait([future], _READ_AWAITED_S)
            except RuntimeError as error:
                log_error(__name__, "starting a thread to read source", error)
        if key not in _reading or not _reading[key].done():
            raise NotYet
        return _reading.pop(key).result()

    def blocks(self, path: str) -> list[Block]:
        """Return a file's loops, branches and scopes. Raises ``NotYet``."""
        return self._keep(path)[1]

    def kept(self, path: str) -> bytes:
        """Return a file as it was first read, since users edit theirs while a job runs."""
        return self._keep(path)[0]

    def _keep(self, path: str) -> tuple[bytes, list[Block]]:
        if path not in self._kept:
            if len(self._kept) >= _FILES_KEPT:
                del self._kept[next(iter(self._kept))]
            self._kept[path] = _with_blocks(self.read(path))
        return self._kept[path]


@lru_cache(maxsize=8)
def _with_blocks(source: bytes) -> tuple[bytes, list[Block]]:
    """Parse a file into blocks. It is cached, since a node's ranks all run the same files."""
    tree = parse(source)
    return source, blocks_of(tree) if tree else []


def _read_into(future: Future[bytes], pid: int, path: str, since: float) -> None:
    source = b""
    try:
        descriptor = os.open(_as_seen_by(pid, path), os.O_RDONLY | os.O_NONBLOCK)
        with open(descriptor, "rb") as file:
            found = os.fstat(descriptor)
            if stat.S_ISREG(found.st_mode) and not since < found.st_mtime <= time.time():
                source = file.read(_LARGEST_FILE)
    except (OSError, ValueError) as error:
        log_error(__name__, f"reading {path!r}", error)
    future.set_result(source)


def _as_seen_by(pid: int, path: str) -> str:
    """Resolve a path in a process's root. The kernel would take absolute links from ours."""
    root = f"/proc/{pid}/root"
    if not os.path.isdir(root):
        return path  # It has ended, or may not be looked into.
    resolved, parts, links = "/", path.split("/"), 0
    while parts and links < _MOST_LINKS:
        candidate = os.path.normpath(os.path.join(resolved, parts.pop(0)))
        if os.path.islink(root + candidate):
            target = os.readlink(root + candidate)
            parts[:0], links = target.split("/"), links + 1
            resolved = "/" if target.startswith("/") else resolved
        else:
            resolved = candidate
    return root + resolved


def full_path(filename: str, folder: str) -> str:
    return filename if filename.startswith("<") else os.path.join(folder, filename)
