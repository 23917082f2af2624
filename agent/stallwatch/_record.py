"""The record: a small piece of shared memory that outlives a frozen or killed process."""

from __future__ import annotations

import _thread
import mmap
import os
import time
from _json import encode_basestring_ascii

from stallwatch import _layout as layout
from stallwatch import _libc
from stallwatch._layout import WORD
from stallwatch._types import Callable

_KINDS = ("site", "frame", "group", "call", "meter", "sync_pattern")
"""Of definitions. Each refers only to kinds before it."""
_STALE_BYTES_KEPT = 65536


class RecordFull(Exception):
    pass


def _encode(value: object) -> str:
    # Importing json would take longer than all the rest of the probe's start.
    if isinstance(value, str):
        return encode_basestring_ascii(value.encode("utf-8", "replace").decode())
    if isinstance(value, dict):
        return "{" + ",".join([f"{_encode(k)}:{_encode(v)}" for k, v in value.items()]) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(map(_encode, value)) + "]"
    return "null" if value is None else str(value).lower()


class Record:
    """Writes a record. It is private memory until it is published.

    Always reach the counters through ``words`` or ``memory``: a forked child is given others.
    """

    def __init__(self) -> None:
        self.facts: dict[str, object] = {}
        self.definitions: dict[str, dict[int, bytes]] = {kind: {} for kind in _KINDS}
        self.defined_bytes = 0
        self._log_bytes = 0
        self._cells_used = 0
        self._free_cells: dict[int, list[int]] = {}
        self._reserved = {0: layout.HEAD_BYTES}
        self.become_private()

    def publish(self, folder: str) -> None:
        """Move into a file in ``folder``. Counters start again from zero."""
        path = os.path.join(folder, f"{os.getpid()}-{time.monotonic_ns()}{layout.RECORD_SUFFIX}")
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        backed: set[int] = set()
        try:
            os.ftruncate(descriptor, layout.TOTAL_BYTES)
            memory = _libc.map_file(descriptor, layout.TOTAL_BYTES)
            for region, length in self._reserved.items():
                _back(memory, backed, region * WORD, region * WORD + length)
        except OSError as error:
            # An empty file still fits, and its name tells the sidecar why there is no record.
            os.rename(path, f"{path}.{error.errno}{layout.FAILURE_SUFFIX}")
            raise
        finally:
            os.close(descriptor)
        self._move_to(memory)
        self.path: str | None = path
        self._backed = backed
        self._rewrite_log()
        self.state(pid=os.getpid())
        self.words[layout.MAGIC] = layout.MAGIC_NUMBER

    def become_private(self) -> None:
        """Move to private memory. After a fork, the file stays the parent's."""
        self.lock = _thread.RLock()
        self.path = None
        self._move_to(mmap.mmap(-1, layout.TOTAL_BYTES, flags=mmap.MAP_PRIVATE))

    def _move_to(self, memory: mmap.mmap) -> None:
        self.memory: mmap.mmap = memory
        self.words = memoryview(memory).cast("q")
        self.words[layout.CELLS_USED] = self._cells_used

    def reserve(self, region: int, length: int) -> None:
        """Make the first ``length`` bytes of a region safe to write. Hold the lock."""
        start, reserved = region * WORD, self._reserved.get(region, 0)
        if length > reserved:
            if self.path is not None:
                _back(self.memory, self._backed, start + reserved, start + length)
            self._reserved[region] = length

    def allocate(self, count: int) -> int:
        """Return the index of ``count`` counters that are all zero."""
        with self.lock:
            if self._free_cells.get(count):
                return self._free_cells[count].pop()
            cell = layout.CELLS + self._cells_used
            if self._cells_used + count > layout.CELL_COUNT:
                raise RecordFull("the record has no room for more counters")
            self.reserve(layout.SLOTS, (cell + count - layout.SLOTS) * WORD)
            self._cells_used += count
            self.words[layout.CELLS_USED] = self._cells_used
            return cell

    def define(self, kind: str, key: int, fields: dict[str, object]) -> None:
        """Say what a cell or a number means, in place of what was said of it before."""
        line = (_encode({"kind": kind, "key": key, **fields}) + "\n").encode()
        with self.lock:
            needed = self.defined_bytes + len(line) - len(self.definitions[kind].get(key, b""))
            if needed > layout.DEFINITIONS_BYTES:
                raise RecordFull("the record has no room for more definitions")
            end = self._log_bytes + len(line)
            fits = end <= min(2 * needed + _STALE_BYTES_KEPT, layout.DEFINITIONS_BYTES)
            self.reserve(layout.DEFINITIONS, end if fits else needed)
            self.definitions[kind][key], self.defined_bytes = line, needed
            if fits:
                self.write(layout.DEFINITIONS * WORD + self._log_bytes, line)
                self._log_bytes = self.words[layout.DEFINITIONS_LENGTH] = end
            else:
                self.revise(lambda: None)

    def release(self, kind: str, key: int, cells: int = 0) -> None:
        """Drop a definition, and free the cells that start at ``key``. Only within ``revise``."""
        self.defined_bytes -= len(self.definitions[kind].pop(key))
        if cells:
            self.write(key * WORD, bytes(cells * WORD))
            self._free_cells.setdefault(cells, []).append(key)

    def revise(self, change: Callable[[], None]) -> None:
        """Change what cells mean. A reader discards what it has copied meanwhile."""
        with self.lock:
            if self.words[layout.REVISION] % 2:
                change()
                return
            try:
                self.words[layout.REVISION] += 1
                change()
            finally:
                self._rewrite_log()
                self.words[layout.REVISION] = (self.words[layout.REVISION] | 1) + 1

    def _rewrite_log(self) -> None:
        log = b"".join([line for lines in self.definitions.values() for line in lines.values()])
        self.write(layout.DEFINITIONS * WORD, log)
        self._log_bytes = self.words[layout.DEFINITIONS_LENGTH] = len(log)

    def state(self, **facts: object) -> None:
        """Update facts that seldom change, such as the rank."""
        with self.lock:
            text = _encode({**self.facts, **facts}).encode()
            if len(text) > layout.FACTS_BYTES:
                raise RecordFull("the record has no room for more facts")
            self.facts.update(facts)
            words = self.words
            sequence = words[layout.FACTS_SEQUENCE] | 1
            words[layout.FACTS_SEQUENCE] = sequence
            self.write(layout.FACTS * WORD, text)
            words[layout.FACTS_LENGTH] = len(text)
            words[layout.FACTS_SEQUENCE] = sequence + 1

    def write(self, offset: int, data: bytes) -> None:
        self.memory[offset : offset + len(data)] = data


def _back(memory: mmap.mmap, backed: set[int], start: int, end: int) -> None:
    for page in range(start // mmap.PAGESIZE, (end - 1) // mmap.PAGESIZE + 1):
        if page not in backed:
            _libc.back_page(memory, page)
            backed.add(page)


record = Record()
