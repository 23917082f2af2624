"""Reads the cells of a record's meters. The job can write anything there, so all is checked."""

import struct
from collections import deque
from statistics import median_low
from typing import NamedTuple

import msgspec

from stallwatch._data import layout
from stallwatch._layout import WORD
from stallwatch_agent.process.guard import log_error
from stallwatch_agent.records.entries import MeterEntry
from stallwatch_agent.records.reader import RecordReader
from stallwatch_agent.source.files import NotYet, full_path
from stallwatch_agent.source.loops import calls_join, judge_loop
from stallwatch_agent.wire.base import clip
from stallwatch_agent.wire.data import Driver, Ending, Outlier, Pass, SyncPattern, marked_batch
from stallwatch_agent.wire.ledger import Site

_LARGEST = 1e40
_LARGEST_COUNT = 2**62
_LARGEST_SECONDS = 1e12
_STEADY_SHARE = 0.7
_MARKS_SENT = 18
_PLAIN: tuple[Ending, Driver] = ("plain", "for")
_NOT_UNDERSTOOD: tuple[Ending, Driver] = ("open", "other")


class Totals(NamedTuple):
    """A meter's running totals, in the order in which the probe writes them."""

    batches: float = 0
    samples: float = 0
    elements: float = 0
    input_ns: float = 0
    compute_ns: float = 0
    synced: float = 0
    """The batches that held a collective."""
    samples_squared: float = 0
    elements_squared: float = 0
    last_compute_ns: float = 0
    stepped: float = 0
    """The batches that held an optimizer's step."""
    at_ns: float = 0
    last_cycle_ns: float = 0


class PassState(NamedTuple):
    figures: Pass
    trusted: bool
    joins: bool
    order: int
    loop_has_ended: bool


def count(value: float) -> int:
    return int(min(max(value, 0), _LARGEST_COUNT))


def seconds(nanoseconds: float) -> float:
    return round(min(max(nanoseconds / 1e9, 0), _LARGEST_SECONDS), 3)


def _block(record: RecordReader, cell: int, words: int) -> tuple[float, ...] | None:
    """Read a stamped block, or return ``None`` if it is unwritten, torn or damaged."""
    if (cell + words) * WORD > len(record.snapshot):
        return None
    first, *values, last = struct.unpack_from(f"{words}d", record.snapshot, cell * WORD)
    is_sound = first and first == last and all(0 <= value < _LARGEST for value in values)
    return tuple(value // 1 for value in values) if is_sound else None


class Meter:
    def __init__(self, record: RecordReader, entry: MeterEntry) -> None:
        self.source = entry.source
        self.totals = Totals()
        self._record = record
        self._entry = entry
        self._cell = entry.key
        self._loop: tuple[Ending, Driver] | None = None
        self._sources: dict[str, bytes] = {}
        """Those that have been read, while others are still awaited."""
        self._cycles_ns: deque[float] = deque(maxlen=15)
        self._passes: dict[int, tuple[float, ...]] = {}

    @property
    def site(self) -> Site:
        return self._record.sites.get(self._entry.site)

    def loop(self) -> tuple[Ending, Driver]:
        if self._loop is None:
            try:
                self._loop = self._read_loop()
            except NotYet:
                pass
            except RecursionError as error:
                log_error(__name__, "judging a loop", error)
                self._loop = _NOT_UNDERSTOOD
        return self._loop or _NOT_UNDERSTOOD

    def _read_loop(self) -> tuple[Ending, Driver]:
        sites, loop = self._record.sites, self._entry.loop
        site = sites.entries.get(self._entry.site)
        if loop is None or site is None:
            return _NOT_UNDERSTOOD
        for filename in loop.files.keys() - self._sources.keys():
            self._sources[filename] = sites.files.read(full_path(filename, site.folder))
        sources, self._sources = self._sources, {}
        ending, driver = _PLAIN if loop.runner == "framework" else _NOT_UNDERSTOOD
        if loop.runner == "user" and site.frames and site.frames[0][0] in sources:
            filename, line = site.frames[0]
            ending, driver = judge_loop(
                sources[filename], line, site.function, loop.files[filename]
            )
        joins = loop.uses_horovod and any(calls_join(sources[n], loop.files[n]) for n in sources)
        return "joins" if joins else ending, driver

    def refresh(self) -> bool:
        """Read the totals again, and say whether they have changed."""
        block = _block(self._record, self._cell, layout.TOTALS_WORDS)
        before = self.totals
        if block is not None:
            self.totals = Totals(*block)
        if self.totals.batches > max(before.batches, 2):  # The first may trace or compile.
            self._cycles_ns.append(self.totals.last_cycle_ns)
        return self.totals != before

    def cycle_s(self) -> float | None:
        return min(median_low(self._cycles_ns) / 1e9, _LARGEST_SECONDS) if self._cycles_ns else None

    def passes(self) -> list[PassState]:
        """List the passes that are kept, oldest first."""
        for place in range(layout.PASSES_KEPT):
            cell = self._cell + layout.PASSES + place * layout.PASS_WORDS
            if block := _block(self._record, cell, layout.PASS_WORDS):
                self._passes[place] = block
        blocks = sorted(self._passes.values())
        return [self._pass(block, block is blocks[-1]) for block in blocks]

    def _pass(self, block: tuple[float, ...], is_latest: bool) -> PassState:
        epoch, length, trusted, joins, order, state, *sums = block
        before, after = sums[: layout.SUMS], sums[layout.SUMS :]
        if is_latest and state == layout.OPEN:
            after = list(map(max, after, self.totals))
        made = Totals(*(end - start for start, end in zip(before, after, strict=True)))
        figures = Pass(
            count(epoch),
            count(length - 1) if length else None,
            count(made.batches),
            state in (layout.EXHAUSTED, layout.READ_AHEAD),
            count(made.synced),
            count(made.samples),
            count(made.elements),
            seconds(made.input_ns),
            seconds(made.compute_ns),
        )
        return PassState(figures, bool(trusted), bool(joins), int(order), state == layout.EXHAUSTED)

    def fingerprints(self) -> tuple[int, ...]:
        cells = range(self._cell + layout.FINGERPRINTS, self._cell + layout.LOADER_WORDS)
        return tuple(sorted(word for word in map(self._record.word, cells) if word > 0))

    def rhythms(self, repertoires: dict[int, int] | None = None) -> tuple[SyncPattern, ...]:
        """List its sync patterns. With ``repertoires``, they also hold what tells step drift."""
        record = self._record
        rhythms = []
        for entry in [each for each in record.sync_patterns.values() if each.meter == self._cell][
            :8
        ]:
            group = next((g for g in record.groups.values() if g.number == entry.group), None)
            usual = record.count(entry.key + layout.SYNC_USUAL_SYNCS)
            if group is None or group.world not in record.facts.worlds or not usual:
                continue
            gap = max(record.count(entry.key + layout.SYNC_USUAL_GAP), 1)
            batches = record.count(entry.key + layout.SYNC_BATCHES)
            rhythm = SyncPattern(
                group=clip(group.name),
                size=size_of(group.members),
                gap=gap,
                operations=max(record.count(entry.key + layout.SYNC_USUAL_OPERATIONS), 1),
                steady=usual >= 2 and (usual + 1) * gap >= _STEADY_SHARE * batches,
                batches=batches,
            )
            if repertoires is not None and group.key in repertoires:
                rhythm = msgspec.structs.replace(
                    rhythm,
                    marks=self._marks(entry.key, batches),
                    oddities=self._oddities(entry.key, rhythm),
                    repertoire=repertoires[group.key],
                )
            rhythms.append(rhythm)
        return tuple(rhythms)

    def _marks(self, cell: int, batches: int) -> tuple[int | None, ...]:
        marks = []
        for level in range(min(batches.bit_length(), _MARKS_SENT)):
            word = self._record.word(cell + layout.SYNC_MARKS + level)
            check, operations = divmod(word, 1 << layout.MARK_BITS)
            is_current = check == marked_batch(batches, level) & layout.MARK_CHECK
            marks.append(operations if is_current else None)
        return tuple(marks)

    def _oddities(self, cell: int, rhythm: SyncPattern) -> tuple[Outlier, ...]:
        first, width = cell + layout.SYNC_OUTLIERS, layout.OUTLIER_WORDS
        oddities = (
            Outlier(*map(self._record.count, range(start, start + width)))
            for start in range(first, cell + layout.SYNC_MARKS, width)
        )
        usual = (rhythm.gap, rhythm.operations)
        odd = (each for each in oddities if each.batch and (each.gap, each.operations) != usual)
        return tuple(sorted(odd, key=lambda each: each.batch))


def size_of(members: tuple[tuple[int, int, int], ...]) -> int:
    return min(max(sum(len(range(*run)) for run in members), 1), 2**20)
