"""How a group's collectives fall among the batches of a loop."""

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
_MOST_RHYTHMS = 4
_MOST_PATTERNS = 128
_TIMES_ODD = 2


class _Rhythm:
    """A sync is a batch that holds collectives. Its pattern is their number and the gap before."""

    def __init__(self, meter_cell: int, group: Group) -> None:
        self._cell = record.allocate(layout.RHYTHM_WORDS)
        record.define("rhythm", self._cell, {"meter": meter_cell, "group": group.number})
        self._operations = self._last_sync = self._usual_syncs = self._oddities = 0
        self._usual_gap = self._usual_operations = 0
        self._patterns: dict[tuple[int, ...], int] = {}

    def release(self) -> None:
        record.release("rhythm", self._cell, layout.RHYTHM_WORDS)

    def _count(self, pattern: tuple[int, ...]) -> int:
        times = self._patterns.get(pattern, 0) + 1
        if times > 1 or len(self._patterns) < _MOST_PATTERNS:
            self._patterns[pattern] = times
        return times

    def beat(self, batch: int, epoch: int, place: int, before: Counts, after: Counts) -> None:
        words, cell = record.words, self._cell
        operations = sum(after) - sum(before)
        if operations:
            self._operations += operations
            gap, self._last_sync = batch - self._last_sync, batch
            if gap == self._usual_gap and operations == self._usual_operations:
                self._usual_syncs += 1
            else:
                self._note_unusual((gap, operations), (batch, epoch, place), before, after)
            words[cell + layout.RHYTHM_USUAL_SYNCS] = self._usual_syncs
        level = 0 if batch & 1 else (batch & -batch).bit_length() - 1
        if level < layout.MARKS_KEPT:
            mark = (batch & layout.MARK_CHECK) << layout.MARK_BITS | self._operations
            words[cell + layout.RHYTHM_MARKS + level] = mark
        words[cell] = batch

    def _note_unusual(
        self, pattern: tuple[int, int], moment: tuple[int, ...], before: Counts, after: Counts
    ) -> None:
        times = self._count(pattern)
        if times > self._usual_syncs:
            self._patterns[self._usual_gap, self._usual_operations] = self._usual_syncs
            (self._usual_gap, self._usual_operations), self._usual_syncs = pattern, times
            record.words[self._cell + layout.RHYTHM_USUAL_GAP] = pattern[0]
            record.words[self._cell + layout.RHYTHM_USUAL_OPERATIONS] = pattern[1]
        # A repeated step must not pass for the metric that is reduced every so often.
        pairs = zip_longest(before, after, fillvalue=0)
        calls = [index for index, (old, new) in enumerate(pairs) if old != new]
        if self._count((*pattern, *calls)) <= _TIMES_ODD:
            self._remember((*moment, *pattern))

    def _remember(self, oddity: tuple[int, ...]) -> None:
        index = self._oddities % layout.ODDITIES_KEPT
        self._oddities += 1
        start = self._cell + layout.RHYTHM_ODDITIES + index * layout.ODDITY_WORDS
        record.words[start] = 0
        for offset in reversed(range(layout.ODDITY_WORDS)):
            record.words[start + offset] = oddity[offset]


class _Tally:
    """How often each collective of one group has been submitted."""

    __slots__ = ("counts", "earlier", "read", "rhythm")

    def __init__(self, group: Group) -> None:
        self.counts: Counts = ()
        self.earlier = group.earlier_collectives
        self.rhythm: _Rhythm | None = None

    def follow(self, group: Group) -> None:
        cells = tuple(group.collective_cells)
        # A getter of one item would give no tuple.
        self.read: Callable[[memoryview], Counts] = (
            itemgetter(*cells) if len(cells) > 1 else lambda words: tuple([words[c] for c in cells])
        )
        if recycled := group.earlier_collectives - self.earlier:
            self.counts, self.earlier = (sum(self.counts) - recycled,), group.earlier_collectives


class Rhythms:
    """Those of one meter."""

    def __init__(self, meter_cell: int) -> None:
        self._meter_cell = meter_cell
        self._tallies: dict[Group, _Tally] = {}
        self._changes_known = self._rhythms = self._batches = 0

    def _learn_calls(self) -> None:
        self._changes_known = _groups.changes
        tallies = {g: each for g, each in self._tallies.items() if g.cell or each.rhythm}
        for group in list(_groups.resident):
            if group.collective_cells and group not in tallies and len(tallies) < _MOST_GROUPS:
                tallies[group] = _Tally(group)
        for group, tally in tallies.items():
            tally.follow(group)
        self._tallies = tallies

    def start_counting(self) -> None:
        """What was submitted until now belongs to no batch."""
        if _groups.changes != self._changes_known:
            self._learn_calls()
        for tally in self._tallies.values():
            tally.counts = tally.read(record.words)

    def batch_done(self, epoch: int, place: int) -> bool:
        """Say whether it held a collective."""
        if _groups.changes != self._changes_known:
            self._learn_calls()
        self._batches += 1
        has_synced = False
        for group, tally in self._tallies.items():
            before = tally.counts
            tally.counts = after = tally.read(record.words)
            if after != before and (len(after) == len(before) or sum(after) != sum(before)):
                has_synced = True
                if tally.rhythm is None and self._rhythms < _MOST_RHYTHMS:
                    self._rhythms += 1
                    tally.rhythm = _Rhythm(self._meter_cell, group)
            if tally.rhythm is not None:
                tally.rhythm.beat(self._batches, epoch, place, before, after)
        return has_synced

    def release(self) -> None:
        for tally in self._tallies.values():
            if tally.rhythm is not None:
                tally.rhythm.release()
