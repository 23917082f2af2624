"""Tracks loops over batches, and their passes."""

from __future__ import annotations

import os
import weakref
from struct import Struct
from time import monotonic_ns
from zlib import crc32

from stallwatch._data import layout
from stallwatch._data.batches import measure
from stallwatch._data.fingerprints import Fingerprints
from stallwatch._data.loop_facts import describe_loop
from stallwatch._data.meter import Meter
from stallwatch._data.sync_patterns import SyncPatterns
from stallwatch._layout import WORD
from stallwatch._record import record
from stallwatch._sites import Site, site_of
from stallwatch._types import FrameType
from stallwatch._waits import is_helper_thread

_MOST_LOADERS = 48
_MOST_AT_ONE_SITE = 6
_ORDER_INDICES = 16
_pack_pass = Struct(f"{layout.PASS_WORDS}d").pack
_loaders: list[_Loader] = []
"""The least recently used comes first."""
_retired: list[tuple[weakref.ref[Meter], int, SyncPatterns]] = []

joins: set[int] = set()
"""The contexts, now open, in which a rank that runs out stands in for its missing batches."""


class _Loader:
    def __init__(self, site: Site, loop: object) -> None:
        self.loop = loop
        self.meter = Meter("loader", site, layout.LOADER_WORDS, loop)
        self.current: Pass | None = None

    def holds(self, source: object) -> bool:
        return self.current is not None and self.current.source() is source

    def is_under_way(self) -> bool:
        return self.current is not None and self.current.is_open() and not self.holds(None)

    def retire(self) -> None:
        if self.current is not None:
            self.current._finish(layout.LEFT)
        _retired.append((weakref.ref(self.meter), self.meter.cell, self.meter.sync_patterns))
        del self.meter


def _loader_for(site: Site, loop: object, source: object) -> _Loader:
    """Find or make a pass's loader. A line may read several sources, or a new one each epoch."""
    with record.lock:
        here = [each for each in _loaders if each.loop is loop]
        loader = next((each for each in reversed(here) if each.holds(source)), None)
        loader = loader or next((each for each in here if each.holds(None)), None)
        if loader is None and len(here) == _MOST_AT_ONE_SITE:
            loader = here[0]
        if loader is not None:
            _loaders.remove(loader)
        elif len(_loaders) >= _MOST_LOADERS:
            record.revise(_recycle_half)
        loader = loader or _Loader(site, loop)
        _loaders.append(loader)
        return loader


def _recycle_half() -> None:
    """Free half of the loaders. Those under way go last, and before them the busiest."""
    most = max(each.meter.count for each in _loaders)
    spare = sorted(_loaders, key=lambda each: (each.is_under_way(), each.meter.count == most))
    for loader in spare[: _MOST_LOADERS // 2]:
        _loaders.remove(loader)
        loader.retire()
    for reference, cell, sync_patterns in list(_retired):
        if reference() is None:  # No thread is still writing to it.
            _retired.remove((reference, cell, sync_patterns))
            sync_patterns.release()
            record.release("meter", cell, layout.LOADER_WORDS)


class Pass:
    """One time through a source of batches. Make it where the job asks for an iterator.

    A length is ``trusted`` unless the job's own code merely claims it. ``is_loop`` is for a
    framework's own loop that is known to take every batch.
    """

    def __init__(
        self,
        source: object,
        frame: FrameType | None,
        length: int | None,
        trusted: bool,
        is_loop: bool = False,
    ) -> None:
        self.source = weakref.ref(source)
        self._site = site_of(frame)
        if is_loop not in self._site.loops:
            self._site.loops[is_loop] = describe_loop(frame, is_loop)
        self._loop = self._site.loops[is_loop]
        self._joins = False
        self._length, self.trusted = length, trusted
        self.is_wrapped = False
        """Another loader reads it, whose batches count in its place."""
        self._meter: Meter | None = None
        self._fingerprints: Fingerprints | None = None
        self._first_indices: list[int] | None = []
        self._before: tuple[float, ...] = ()
        self._epoch = self._order = self._batches = self._asked_ns = self._stamp = 0

    def _begin(self) -> None:
        """Open the pass, at the first request for a batch: a graph may read them instead."""
        self._epoch = 1
        loader = _loader_for(self._site, self._loop, self.source())
        meter = loader.meter
        if loader.current is None:
            self._fingerprints = Fingerprints(meter.cell + layout.FINGERPRINTS)
        else:
            self._epoch += loader.current._epoch
            loader.current._finish(layout.LEFT)
        self._joins = bool(joins)
        loader.current, self._meter, self._before = self, meter, meter.sums()
        meter.sync_patterns.start_counting()
        self._publish(meter, layout.OPEN)

    def is_open(self) -> bool:
        return self._meter is not None

    def batch_requested(self) -> None:
        """End the timing of the previous batch, and start to time the wait for the next."""
        if not self._epoch:
            self._begin()
        self._asked_ns = now = monotonic_ns()
        if self._meter is not None:
            self._meter.end(now, self._epoch, self._batches)

    def batch_received(self, batch: object, indices: list[int] | None = None) -> None:
        meter = self._meter
        if meter is None:
            return
        now = monotonic_ns()
        samples, elements = measure(batch)
        if indices:
            samples = len(indices)  # Which is right for a batch that has time first, too.
            if self._first_indices is not None:
                self._note_order(meter, self._first_indices + indices)
        if self._fingerprints is not None and not self._fingerprints.add(batch, indices):
            self._fingerprints = None
        self._batches += 1
        meter.begin(now, 1, samples, elements, now - self._asked_ns)

    def batches_assumed(self, batches: int, samples: int, elements: int) -> None:
        """Count batches that a graph is about to fetch by itself."""
        if self._meter is not None:
            self._batches += batches
            self._meter.begin(monotonic_ns(), batches, samples * batches, elements * batches, 0)

    def take_back(self, batches: int, samples: int, elements: int) -> None:
        """Subtract assumed batches that never came."""
        if self._meter is not None and batches:
            self._meter.take_back(batches, samples * batches, elements * batches)

    def exhausted(self) -> None:
        self._finish(layout.READ_AHEAD if is_helper_thread() else layout.EXHAUSTED)

    def _note_order(self, meter: Meter, indices: list[int]) -> None:
        self._first_indices = indices = indices[:_ORDER_INDICES]
        if len(indices) == _ORDER_INDICES:
            self._first_indices = None
            if sorted(indices) not in (indices, indices[::-1]):
                self._order = crc32(repr(indices).encode())
                self._publish(meter, layout.OPEN)

    def _finish(self, state: int) -> None:
        meter, self._meter, self._fingerprints = self._meter, None, None
        if meter is not None:
            meter.abandon(self._epoch, self._batches)
            meter.publish()
            self._publish(meter, state)

    def _publish(self, meter: Meter, state: int) -> None:
        self._stamp += 1
        stamp = self._epoch * 4 + self._stamp
        place = 1 + self._epoch % (layout.PASSES_KEPT - 1) if self._epoch > 1 else 0
        block = _pack_pass(
            *(stamp, self._epoch, 0 if self._length is None else self._length + 1, self.trusted),
            *(self._joins, self._order, state, *self._before, *meter.sums(), stamp),
        )
        record.write((meter.cell + layout.PASSES + place * layout.PASS_WORDS) * WORD, block)


os.register_at_fork(after_in_child=_loaders.clear)
