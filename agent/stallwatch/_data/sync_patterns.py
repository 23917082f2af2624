"""Records how a group's collectives fall among the batches of a loop."""

from __future__ import annotations

from itertools import zip_longest
from operator import itemgetter

from stallwatch import _groups
from stallwatch._data import layout
from stallwatch._groups import Group
from stallwatch._record import record
from stallwatch._types import TYPE_CHECKING, Callable

if TYPE_CHECKING:
    Counts = tuple[int, ...]

_MOST_GROUPS = 32
_MOST_GROUPS_FOLLOWED = 4
_MOST_PATTERNS = 128
_TIMES_AN_OUTLIER = 2


class _SyncPattern:
    """One group's usual number of collectives in a batch, the gap between such, and outliers."""

    def __init__(self, meter_cell: int, group: Group) -> None:
        self._cell = record.allocate(layout.SYNC_WORDS)
        record.define("sync_pattern", self._cell, {"meter": meter_cell, "group": group.number})
        self._operations = self._last_sync = self._usual_syncs = self._outliers = 0
        self._usual_gap = self._usual_operations = 0
        self._patterns: dict[tuple[int, ...], int] = {}

    def release(self) -> None:
        record.release("sync_pattern", self._cell, layout.SYNC_WORDS)

    def _count(self, pattern: tuple[int, ...]) -> int:
        times = self._patterns.get(pattern, 0) + 1
        if times > 1 or len(self._patterns) < _MOST_PATTERNS:
            self._patterns[pattern] = times
        return times

    def add_batch(self, batch: int, epoch: int, place: int, before: Counts, after: Counts) -> None:
        words, cell = record.words, self._cell
        operations = sum(after) - sum(before)
        if operations:
            self._operations += operations
            gap, self._last_sync = batch - self._last_sync, batch
            if gap == self._usual_gap and operations == self._usual_operations:
                self._usual_syncs += 1
            else:
                self._note_unusual((gap, operations), (batch, epoch, place), before, after)
            words[cell + layout.SYNC_USUAL_SYNCS] = self._usual_syncs
        level = 0 if batch & 1 else (batch & -batch).bit_length() - 1
        if level < layout.MARKS_KEPT:
            mark = (batch & layout.MARK_CHECK) << layout.MARK_BITS | self._operations
            words[cell + layout.SYNC_MARKS + level] = mark
        words[cell] = batch

    def _note_unusual(
        self, pattern: tuple[int, int], moment: tuple[int, ...], before: Counts, after: Counts
    ) -> None:
        times = self._count(pattern)
        if times > self._usual_syncs:
            self._patterns[self._usual_gap, self._usual_operations] = self._usual_syncs
            (self._usual_gap, self._usual_operations), self._usual_syncs = pattern, times
            record.words[self._cell + layout.SYNC_USUAL_GAP] = pattern[0]
            record.words[self._cell + layout.SYNC_USUAL_OPERATIONS] = pattern[1]
        # A repeated step must not pass for the metric that is reduced every so often.
        pairs = zip_longest(before, after, fillvalue=0)
        calls = [index for index, (old, new) in enumerate(pairs) if old != new]
        if self._count((*pattern, *calls)) <= _TIMES_AN_OUTLIER:
            self._remember((*moment, *pattern))

    def _remember(self, outlier: tuple[int, ...]) -> None:
        index = self._outliers % layout.OUTLIERS_KEPT
        self._outliers += 1
        start = self._cell + layout.SYNC_OUTLIERS + index * layout.OUTLIER_WORDS
        record.words[start] = 0
        for offset in reversed(range(layout.OUTLIER_WORDS)):
            record.words[start + offset] = outlier[offset]


class _GroupCounter:
    """How often each collective of one group has been submitted."""

    __slots__ = ("counts", "earlier", "read", "sync_pattern")

    def __init__(self, group: Group) -> None:
        self.counts: Counts = ()
        self.earlier = group.earlier_collectives
        self.sync_pattern: _SyncPattern | None = None

    def follow(self, group: Group) -> None:
        cells = tuple(group.collective_cells)
        # A getter of one item would give no tuple.
        self.read: Callable[[memoryview], Counts] = (
            itemgetter(*cells) if len(cells) > 1 else lambda words: tuple([words[c] for c in cells])
        )
        if recycled := group.earlier_collectives - self.earlier:
            self.counts, self.earlier = (sum(self.counts) - recycled,), group.earlier_collectives


class SyncPatterns:
    """The sync patterns of one meter, by group."""

    def __init__(self, meter_cell: int) -> None:
        self._meter_cell = meter_cell
        self._counters: dict[Group, _GroupCounter] = {}
        self._changes_known = self._followed = self._batches = 0

    def _learn_calls(self) -> None:
        self._changes_known = _groups.changes
        counters = {g: each for g, each in self._counters.items() if g.cell or each.sync_pattern}
        for group in list(_groups.in_record):
            if group.collective_cells and group not in counters and len(counters) < _MOST_GROUPS:
                counters[group] = _GroupCounter(group)
        for group, counter in counters.items():
            counter.follow(group)
        self._counters = counters

    def start_counting(self) -> None:
        """Start from the present counts: what was submitted until now belongs to no batch."""
        if _groups.changes != self._changes_known:
            self._learn_calls()
        for counter in self._counters.values():
            counter.counts = counter.read(record.words)

    def batch_done(self, epoch: int, place: int) -> bool:
        """Record a finished batch, and say whether it held a collective."""
        if _groups.changes != self._changes_known:
            self._learn_calls()
        self._batches += 1
        has_synced = False
        for group, counter in self._counters.items():
            before = counter.counts
            counter.counts = after = counter.read(record.words)
            if after != before and (len(after) == len(before) or sum(after) != sum(before)):
                has_synced = True
                if counter.sync_pattern is None and self._followed < _MOST_GROUPS_FOLLOWED:
                    self._followed += 1
                    counter.sync_pattern = _SyncPattern(self._meter_cell, group)
            if counter.sync_pattern is not None:
                counter.sync_pattern.add_batch(self._batches, epoch, place, before, after)
        return has_synced

    def release(self) -> None:
        for counter in self._counters.values():
            if counter.sync_pattern is not None:
                counter.sync_pattern.release()
