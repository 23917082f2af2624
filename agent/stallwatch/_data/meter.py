"""Keeps running totals of something that repeats: batches, or steps."""

from __future__ import annotations

import itertools
from struct import Struct

from stallwatch import _recycling, _waits
from stallwatch._data import layout
from stallwatch._data.sync_patterns import SyncPatterns
from stallwatch._layout import OPTIMIZER_STEPS, SLOT_WAITED_NS, SLOTS, WORD
from stallwatch._record import record
from stallwatch._sites import Site

_pack_totals = Struct(f"{layout.TOTALS_WORDS}d").pack
_numbers = itertools.count()


class Meter:
    """The totals of one ``source``: ``loader``, ``step`` or ``optimizer``."""

    def __init__(
        self, source: str, site: Site, words: int = layout.TOTALS_WORDS, loop: object = None
    ) -> None:
        self.site = site  # Held, so that it is not recycled.
        with record.lock:
            _recycling.make_room()
            self.cell = record.allocate(words)
            fields = {"number": next(_numbers), "source": source, "site": site.number}
            record.define("meter", self.cell, {**fields, "loop": loop})
        self.sync_patterns = SyncPatterns(self.cell)
        self._span = slice(self.cell * WORD, (self.cell + layout.TOTALS_WORDS) * WORD)
        # Sums are floats, which are quicker to pack.
        self.count = self._input_ns = self._compute_ns = self._last_compute_ns = 0.0
        self._samples = self._elements = self._samples_squared = self._elements_squared = 0.0
        self._synced = self._stepped = self._stamp = 0.0
        self._began_ns = self._at_ns = self._last_cycle_ns = self._waited_ns = self._steps = 0
        self._slot = SLOTS

    def sums(self) -> tuple[float, ...]:
        amounts = self.count, self._samples, self._elements
        return (*amounts, self._input_ns, self._compute_ns, self._synced)

    def begin(self, now: int, count: int, samples: float, elements: float, input_ns: int) -> None:
        """Count what has arrived, and start to time the work on it."""
        self.count += count
        self._samples += samples
        self._elements += elements
        self._samples_squared += samples * samples / count
        self._elements_squared += elements * elements / count
        slot, words = _waits.current.slot, record.words
        waited_ns = words[(slot or SLOTS) + SLOT_WAITED_NS]
        if slot == self._slot:  # A loader may itself wait for other ranks.
            input_ns -= waited_ns - self._waited_ns
        if input_ns > 0:
            self._input_ns += input_ns
        self._slot = slot or SLOTS
        self._last_cycle_ns = (now - self._at_ns) // count
        self._began_ns = self._at_ns = now
        self._waited_ns = waited_ns
        self._steps = words[OPTIMIZER_STEPS]
        self.publish()

    def take_back(self, count: int, samples: float, elements: float) -> None:
        self.count -= count
        self._samples -= samples
        self._elements -= elements
        self._samples_squared -= samples * samples / count
        self._elements_squared -= elements * elements / count

    def end(self, now: int, epoch: int, place: int) -> None:
        """Stop timing the latest batch or step. Waiting for other ranks is left out of its time."""
        words = record.words
        waited_before, self._waited_ns = self._waited_ns, words[self._slot + SLOT_WAITED_NS]
        if self._began_ns:
            compute_ns = now - self._began_ns - (self._waited_ns - waited_before)
            self._last_compute_ns = last_ns = compute_ns + 0.0 if compute_ns > 0 else 0.0
            self._compute_ns += last_ns
            self._began_ns = 0
            if words[OPTIMIZER_STEPS] != self._steps:
                self._stepped += 1.0
            if self.sync_patterns.batch_done(epoch, place):
                self._synced += 1.0

    def abandon(self, epoch: int, place: int) -> None:
        """Close the latest batch without a time, since the loop was left at some unknown moment."""
        if self._began_ns:
            self._began_ns = 0
            self._synced += self.sync_patterns.batch_done(epoch, place)

    def publish(self) -> None:
        self._stamp = stamp = self._stamp + 1.0
        record.memory[self._span] = _pack_totals(
            stamp,
            self.count,
            self._samples,
            self._elements,
            self._input_ns,
            self._compute_ns,
            self._synced,
            self._samples_squared,
            self._elements_squared,
            self._last_compute_ns,
            self._stepped,
            self._at_ns,
            self._last_cycle_ns,
            stamp,
        )
