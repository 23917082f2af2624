"""Reads one record. It copies rather than maps, so nothing done to the file can hurt it."""

import os
from collections import Counter
from collections.abc import Callable
from typing import Any

import msgspec

from stallwatch import _layout as layout
from stallwatch._layout import WORD
from stallwatch_agent.records.entries import (
    LARGEST_COUNT,
    CallEntry,
    FrameEntry,
    GroupEntry,
    MeterEntry,
    RankFacts,
    SiteEntry,
    SyncPatternEntry,
)
from stallwatch_agent.records.paths import Paths
from stallwatch_agent.records.sites import Sites
from stallwatch_agent.source.files import SourceFiles

_READS_TRIED = 4
_decode = msgspec.json.Decoder(
    SiteEntry | FrameEntry | GroupEntry | CallEntry | MeterEntry | SyncPatternEntry
).decode


class DamagedRecord(Exception):
    pass


class RecordReader:
    def __init__(self, path: str) -> None:
        self.path = path
        self.facts = RankFacts()
        self.sites = Sites(SourceFiles())
        self.paths = Paths(self.sites.files)
        self.groups: dict[int, GroupEntry] = {}
        self.calls: dict[int, CallEntry] = {}
        self.meters: dict[int, MeterEntry] = {}
        self.sync_patterns: dict[int, SyncPatternEntry] = {}
        self.snapshot = b""
        self._words = memoryview(bytes(layout.HEAD_BYTES)).cast("q")
        self._waits_seen: Counter[int] = Counter()
        """For each slot, how many snapshots have shown a new wait."""
        self._facts_sequence = 0
        self._definitions_read = self._revision = self._recycled = 0
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)

    @classmethod
    def empty(cls, facts: RankFacts) -> "RecordReader":
        """Stand in for the record of a process that has no probe."""
        record = cls(os.devnull)
        record.path, record.facts = "", facts
        return record

    def close(self) -> None:
        os.close(self._descriptor)

    def is_deleted(self) -> bool:
        return os.fstat(self._descriptor).st_nlink == 0

    def refresh(self) -> bool:
        """Take a new snapshot, or return False if the record is not ready yet."""
        for _ in range(_READS_TRIED):
            used = min(max(self._fresh_word(layout.CELLS_USED), 0), layout.CELL_COUNT)
            snapshot = self.read(0, layout.CELLS + used)
            if snapshot == self.snapshot:
                return self.facts.pid > 0
            words = memoryview(snapshot).cast("q")
            if words[layout.MAGIC] == 0 and not self.snapshot:
                return False
            if words[layout.MAGIC] != layout.MAGIC_NUMBER:
                raise DamagedRecord("it is damaged, or from another version of stallwatch")
            # They are read later, so that every cell in the snapshot that counts has its meaning.
            definitions = self._new_definitions(words[layout.REVISION])
            if definitions is not None and words[layout.CELLS_USED] == used:
                break
        if definitions is None:  # Cells are being recycled, so the earlier ones must do.
            if not self.snapshot:
                return False
            snapshot = snapshot[: layout.CELLS * WORD] + self.snapshot[layout.CELLS * WORD :]
        totals = [slot + layout.SLOT_WAITED_NS for slot in self.slots()]
        before = list(map(self.word, totals))
        self._words = memoryview(snapshot).cast("q")
        for total, waited_ns in zip(totals, before, strict=True):
            self._waits_seen[total - layout.SLOT_WAITED_NS] += self.word(total) != waited_ns
        try:
            self._read_facts(snapshot)
            if definitions is not None:
                self._define(definitions)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise DamagedRecord(f"it is damaged: {error}") from None
        self.snapshot = snapshot
        return self.facts.pid > 0

    def operations(self) -> int:
        """Count all that it has submitted, recycled calls included."""
        counted = sum(map(self.count, self.calls))
        return counted + self._recycled + self.count(layout.OTHER_OPERATIONS)

    def is_off(self, counters: str) -> bool:
        """Say whether a hook that keeps these counters has switched off."""
        return counters in self.facts.off or bool(self.word(layout.HOOK_OVERFLOWED))

    def read(self, first_word: int, count: int) -> bytes:
        data = os.pread(self._descriptor, count * WORD, first_word * WORD)
        return data.ljust(count * WORD, b"\0")

    def word(self, index: int) -> int:
        """Read a word of the snapshot. A cell that is newer than the snapshot reads 0."""
        return self._words[index] if 0 <= index < len(self._words) else 0

    def count(self, index: int) -> int:
        """Read a word, clamped to what a report may hold."""
        word = self._words[index] if 0 <= index < len(self._words) else 0  # The hottest path.
        return word if 0 <= word <= LARGEST_COUNT else self._within(index, LARGEST_COUNT)

    def slots(self) -> range:
        used = max(self._within(layout.SLOTS_USED, layout.SLOT_COUNT), 1)
        return range(layout.SLOTS, layout.SLOTS + used * layout.SLOT_WORDS, layout.SLOT_WORDS)

    def living_slots(self, has_thread: Callable[[int], bool]) -> list[int]:
        main, *others = self.slots()
        return [main, *(s for s in others if has_thread(self.count(s + layout.SLOT_THREAD)))]

    def training_thread(self) -> int:
        """Return the native id of the thread that makes the steps, or 0 for the main thread."""
        slot = self.word(layout.TRAINING_SLOT)
        return self.count(slot + layout.SLOT_THREAD) if slot in self.slots() else 0

    def training_slot(self) -> int:
        """Return the slot of the thread that makes the steps, or else that waits most often."""
        if (slot := self.word(layout.TRAINING_SLOT)) in self.slots():
            return slot
        return max(self.slots(), key=lambda each: (self._waits_seen[each], self._waited_in(each)))

    def waited_ns(self) -> int:
        """Sum up the training loop's waits. Those of other threads cost it nothing."""
        return self._waited_in(self.training_slot())

    def background_waited_ns(self) -> int:
        """Sum up the finished waits of all other threads, such as one that saves checkpoints."""
        return sum(map(self._waited_in, self.slots())) - self.waited_ns()

    def _waited_in(self, slot: int) -> int:
        return max(self.word(slot + layout.SLOT_WAITED_NS), 0)

    def phase(self) -> str | None:
        start = layout.PHASE * WORD
        text = self.snapshot[start : start + self._within(layout.PHASE_LENGTH, layout.PHASE_BYTES)]
        return text.decode(errors="ignore") or None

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
            self.facts = msgspec.json.decode(text, type=RankFacts)
            self._facts_sequence = sequence

    def _new_definitions(self, revision: int) -> bytes | None:
        """Read the definitions not yet seen, or return ``None`` if the revision has changed."""
        start = self._definitions_read if revision == self._revision else 0
        length = min(self._fresh_word(layout.DEFINITIONS_LENGTH), layout.DEFINITIONS_BYTES)
        lines = os.pread(
            self._descriptor, max(length - start, 0), layout.DEFINITIONS * WORD + start
        )
        is_current = revision % 2 == 0 and self._fresh_word(layout.REVISION) == revision
        return lines if is_current else None

    def _define(self, lines: bytes) -> None:
        tables: dict[type, dict[int, Any]] = {
            SiteEntry: self.sites.entries,
            FrameEntry: self.paths.entries,
            GroupEntry: self.groups,
            CallEntry: self.calls,
            MeterEntry: self.meters,
            SyncPatternEntry: self.sync_patterns,
        }
        is_revised = self.word(layout.REVISION) != self._revision
        if is_revised:
            self._revision, self._definitions_read = self.word(layout.REVISION), 0
            for table in tables.values():
                table.clear()
        for entry in map(_decode, lines.splitlines()):
            if isinstance(entry, CallEntry) and entry.group not in self.groups:
                raise DamagedRecord("it is damaged: a call has no group")
            tables[type(entry)][entry.key] = entry
        self._definitions_read += len(lines)
        if is_revised:
            self._recycled = self.count(layout.RECYCLED_OPERATIONS)
            self.sites.forget_dropped()
            self.paths.forget_dropped()
