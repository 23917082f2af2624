"""Reads one record. It copies rather than maps, so nothing done to the file can hurt it."""

import contextlib
import os
from collections import defaultdict

import msgspec

from stallwatch import _layout as layout
from stallwatch._layout import WORD
from stallwatch_agent.records.entries import (
    CallEntry,
    Facts,
    GroupEntry,
    Kind,
    SignatureEntry,
    SiteEntry,
)
from stallwatch_agent.wire.base import MAX_TEXT, clip
from stallwatch_agent.wire.ledger import Site

_LARGEST_COUNT = 2**48
_READS_TRIED = 4


class DamagedRecord(Exception):
    pass


class RecordReader:
    def __init__(self, path: str) -> None:
        self.path = path
        self.facts = Facts()
        self.sites: dict[int, Site] = {}
        self.groups: dict[int, GroupEntry] = {}
        self.calls: dict[int, CallEntry] = {}
        self.other_definitions: defaultdict[str, list[bytes]] = defaultdict(list)
        """The lines of every other kind, for whoever knows it."""
        self.snapshot = b""
        self._words = memoryview(bytes(layout.HEAD_BYTES)).cast("q")
        self._facts_sequence = 0
        self._definitions_read = 0
        self._descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)

    def close(self) -> None:
        os.close(self._descriptor)

    def is_deleted(self) -> bool:
        return os.fstat(self._descriptor).st_nlink == 0

    def refresh(self) -> bool:
        """Take a new snapshot, or return False if the record is not ready yet."""
        for _ in range(_READS_TRIED):
            used = self._within(layout.CELLS_USED, layout.CELL_COUNT)
            snapshot = self.read(0, layout.CELLS + used)
            if snapshot == self.snapshot:
                return True
            words = memoryview(snapshot).cast("q")
            if words[layout.MAGIC] == 0 and not self.snapshot:
                return False
            if words[layout.MAGIC] != layout.MAGIC_NUMBER:
                raise DamagedRecord("it is damaged, or from another version of stallwatch")
            self._words = words
            if words[layout.CELLS_USED] == used:
                break
        try:
            self._read_facts(snapshot)
            self._read_definitions()
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise DamagedRecord(f"it is damaged: {error}") from None
        self.snapshot = snapshot
        return self.facts.pid > 0

    def read(self, first_word: int, count: int) -> bytes:
        data = os.pread(self._descriptor, count * WORD, first_word * WORD)
        return data.ljust(count * WORD, b"\0")

    def write_word(self, index: int, value: int) -> None:
        os.pwrite(self._descriptor, value.to_bytes(WORD, "little", signed=True), index * WORD)

    def touch(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._descriptor)

    def word(self, index: int) -> int:
        """From the snapshot, in which a cell that is newer than it reads 0."""
        return self._words[index] if 0 <= index < len(self._words) else 0

    def count(self, index: int) -> int:
        """A word that is to go into a report."""
        word = self._words[index] if 0 <= index < len(self._words) else 0  # The hottest path.
        return word if 0 <= word <= _LARGEST_COUNT else self._within(index, _LARGEST_COUNT)

    def slots(self) -> range:
        used = max(self._within(layout.SLOTS_USED, layout.SLOT_COUNT), 1)
        return range(layout.SLOTS, layout.SLOTS + used * layout.SLOT_WORDS, layout.SLOT_WORDS)

    def phase(self) -> str | None:
        start = layout.PHASE * WORD
        text = self.snapshot[start : start + self._within(layout.PHASE_LENGTH, layout.PHASE_BYTES)]
        return text.decode("utf-8", "ignore") or None

    def _within(self, index: int, limit: int) -> int:
        word = self.word(index)
        return 0 if word < 0 else limit if word > limit else word

    def _fresh_word(self, index: int) -> int:
        return int.from_bytes(self.read(index, 1), "little", signed=True)

    def _read_facts(self, snapshot: bytes) -> None:
        sequence = self.word(layout.FACTS_SEQUENCE)
        if sequence == self._facts_sequence or sequence % 2:
            return
        if self._fresh_word(layout.FACTS_SEQUENCE) == sequence:
            start = layout.FACTS * WORD
            text = snapshot[start : start + self._within(layout.FACTS_LENGTH, layout.FACTS_BYTES)]
            self.facts = msgspec.json.decode(text, type=Facts)
            self._facts_sequence = sequence

    def _read_definitions(self) -> None:
        # The length is read afresh, so that every cell in the snapshot that counts has its meaning.
        length = self._fresh_word(layout.DEFINITIONS_LENGTH)
        missing = min(length, layout.DEFINITIONS_BYTES) - self._definitions_read
        if missing > 0:
            offset = layout.DEFINITIONS * WORD + self._definitions_read
            for line in os.pread(self._descriptor, missing, offset).splitlines():
                self._define(line)
            self._definitions_read += missing

    def _define(self, line: bytes) -> None:
        kind = msgspec.json.decode(line, type=Kind).kind
        if kind == "site":
            site = msgspec.json.decode(line, type=SiteEntry)
            self.sites[site.number] = Site(
                where=clip(site.where, MAX_TEXT),
                function=clip(site.function),
                path=tuple(clip(step, MAX_TEXT) for step in site.path[-64:]),
            )
        elif kind == "group":
            group = msgspec.json.decode(line, type=GroupEntry)
            if any(step == 0 for _, _, step in group.members):
                raise DamagedRecord("it is damaged: a group's members make no sense")
            self.groups[group.cell] = group
        elif kind == "call":
            call = msgspec.json.decode(line, type=CallEntry)
            if call.group not in self.groups or call.site not in self.sites:
                raise DamagedRecord("it is damaged: a call has no group or no site")
            self.calls[call.cell] = call
        elif kind == "signature":
            signature = msgspec.json.decode(line, type=SignatureEntry)
            if earlier := self.calls.get(signature.call):
                self.calls[signature.call] = msgspec.structs.replace(
                    earlier, shape=signature.shape, dtype=signature.dtype
                )
        else:
            self.other_definitions[kind].append(line)
