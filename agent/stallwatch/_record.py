"""The record: a small piece of shared memory that outlives a frozen or killed process."""

from __future__ import annotations

import _thread
import mmap
import os
import time
from _json import encode_basestring_ascii

from stallwatch import _layout as layout
from stallwatch._layout import WORD

_RESERVE_STEP = 16384


class RecordFull(Exception):
    pass


def _encode(value: object) -> str:
    # Importing json would take longer than all the rest of the probe's start.
    if isinstance(value, str):
        return encode_basestring_ascii(value.encode("utf-8", "replace").decode())
    if isinstance(value, dict):
        return "{" + ",".join(f"{_encode(k)}:{_encode(v)}" for k, v in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(map(_encode, value)) + "]"
    return "null" if value is None else str(value).lower()


class Record:
    """Private memory until it is published.

    Always reach the counters through ``words`` or ``memory``: a forked child is given others.
    """

    def __init__(self) -> None:
        self.facts: dict[str, object] = {}
        self._cells_used = 0
        self._defined = 0
        self._reserved: dict[int, int] = {}
        self.become_private()

    def publish(self, folder: str) -> None:
        """Move into a file in ``folder``. Counters start again from zero."""
        path = os.path.join(folder, f"{os.getpid()}-{time.monotonic_ns()}{layout.RECORD_SUFFIX}")
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        ends = {
            0: layout.HEAD_BYTES,
            layout.SLOTS: (layout.CELLS - layout.SLOTS + self._cells_used) * WORD,
            layout.DEFINITIONS: self._defined,
        }
        try:
            for region, length in ends.items():
                if length and (region == 0 or self._reserved):
                    os.posix_fallocate(descriptor, region * WORD, length)
            os.ftruncate(descriptor, layout.TOTAL_BYTES)
            memory = mmap.mmap(descriptor, layout.TOTAL_BYTES)
        except OSError as error:
            # An empty file still fits, and its name tells the sidecar why there is no record.
            os.close(descriptor)
            os.rename(path, f"{path}.{error.errno}{layout.FAILURE_SUFFIX}")
            raise
        self._reserved = ends if self._reserved else {}
        self._move_to(memory)
        self.path: str | None = path
        self._descriptor = descriptor
        self._inode = os.fstat(descriptor).st_ino
        self.state(pid=os.getpid())
        self.words[layout.MAGIC] = layout.MAGIC_NUMBER

    def become_private(self) -> None:
        """After a fork, the file stays the parent's."""
        self.lock = _thread.RLock()
        self.path = None
        self._move_to(mmap.mmap(-1, layout.TOTAL_BYTES, flags=mmap.MAP_PRIVATE))

    def _move_to(self, memory: mmap.mmap) -> None:
        if self._defined:
            span = slice(layout.DEFINITIONS * WORD, layout.DEFINITIONS * WORD + self._defined)
            memory[span] = self.memory[span]
        self.memory: mmap.mmap = memory
        self.words = memoryview(memory).cast("q")
        self.words[layout.DEFINITIONS_LENGTH] = self._defined
        self.words[layout.CELLS_USED] = self._cells_used

    def reserve(self, region: int, length: int) -> None:
        """Back the first ``length`` bytes of a region.

        Touching a page that a full file system cannot back would kill the job with SIGBUS.
        """
        if length <= self._reserved.get(region, 0):
            return
        length = min(length + _RESERVE_STEP, layout.TOTAL_BYTES - region * WORD)
        if self.path is not None:
            # A job that closes all descriptors may have given this number to a file of its own.
            if os.fstat(self._descriptor).st_ino != self._inode:
                raise RecordFull("the job closed the record")
            os.posix_fallocate(self._descriptor, region * WORD, length)
        self._reserved[region] = length

    def allocate(self, count: int) -> int:
        """The index of ``count`` new counters."""
        with self.lock:
            cell = layout.CELLS + self._cells_used
            if self._cells_used + count > layout.CELL_COUNT:
                raise RecordFull("the record has no room for more counters")
            self.reserve(layout.SLOTS, (cell + count - layout.SLOTS) * WORD)
            self._cells_used += count
            self.words[layout.CELLS_USED] = self._cells_used
            return cell

    def define(self, kind: str, **fields: object) -> None:
        """Append what never changes, such as the meaning of a cell."""
        line = (_encode({"kind": kind, **fields}) + "\n").encode()
        with self.lock:
            end = self._defined + len(line)
            if end > layout.DEFINITIONS_BYTES:
                raise RecordFull("the record has no room for more definitions")
            self.reserve(layout.DEFINITIONS, end)
            self.write(layout.DEFINITIONS * WORD + self._defined, line)
            self._defined = self.words[layout.DEFINITIONS_LENGTH] = end

    def state(self, **facts: object) -> None:
        """Change what seldom changes, such as the rank."""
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


record = Record()
