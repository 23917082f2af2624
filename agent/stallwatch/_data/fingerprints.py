"""Checksums a few values of a loader's first pass: the only values that the probe reads."""

from __future__ import annotations

from itertools import islice
from zlib import crc32

from stallwatch._data import layout
from stallwatch._data.batches import leaves
from stallwatch._record import record
from stallwatch._types import Any

_LEAVES = 4
_VALUES = 24
_MOST_ROWS_READ = 128
_LARGEST_INDEX = 2**30


def _values(leaf: Any, row: int | None) -> list[Any]:
    """Sample values from all over an array, since corners are often padding. Never a device's."""
    library = type(leaf).__module__.partition(".")[0]
    if library == "tensorflow":
        if "CPU" not in leaf.backing_device:
            return []
        leaf, library = leaf._numpy(), "numpy"
    if library == "torch":
        if not leaf.is_cpu or not leaf.is_contiguous():
            return []
        # Not by way of numpy(), after which the tensor could not be resized any more.
        flat = (leaf.detach() if row is None else leaf.detach()[row]).view(-1)
        return flat[:: flat.numel() // _VALUES + 1].tolist()  # type: ignore[no-any-return]
    if library == "numpy":
        part = leaf if row is None else leaf[row : row + 1]
        return part.flat[:: part.size // _VALUES + 1].tolist()  # type: ignore[no-any-return]
    if isinstance(leaf, (list, tuple)):
        return list(leaf[:: len(leaf) // _VALUES + 1]) if row is None else [leaf[row]]
    return []


def _digest(batch: object, row: int | None = None, rows: int = 0) -> int:
    """Return the checksum of a batch or of one of its rows, or 0 if nothing could be read."""
    values: list[object] = []
    try:
        for leaf in islice(leaves(batch), _LEAVES):
            if row is None or len(leaf) == rows:
                values += _values(leaf, row)
    except Exception:
        return 0
    plain = [value[:64] for value in values if type(value) in (str, bytes)]  # type: ignore[index]
    plain += [value for value in values if type(value) in (int, float, bool)]
    return crc32(ascii(plain).encode()) if plain else 0


class Fingerprints:
    """Checksums of the first batches, and of the samples with the lowest indices.

    Ranks that shuffle one data set differently share no batch, but they meet at those samples.
    A fingerprint is a checksum, below which batch or sample it belongs to.
    """

    def __init__(self, cell: int) -> None:
        self._cell = cell
        self._batches = self._rows_read = 0
        self._lowest: list[int] = []
        self._bound = _LARGEST_INDEX

    def add(self, batch: object, indices: list[int] | None) -> bool:
        """Take a batch's fingerprints, and say whether a later batch could add any."""
        if self._batches < layout.BATCH_FINGERPRINTS:
            digest = _digest(batch)
            record.words[self._cell + self._batches] = digest and self._batches << 32 | digest
            self._batches += 1
        if indices and self._rows_read < _MOST_ROWS_READ and min(indices) < self._bound:
            for index in sorted(set(indices))[: layout.ROW_FINGERPRINTS]:
                if 0 <= index < self._bound and index not in self._lowest:
                    self._add_row(index, _digest(batch, indices.index(index), len(indices)))
        can_be_lower = self._rows_read < _MOST_ROWS_READ and self._bound >= layout.ROW_FINGERPRINTS
        return self._batches < layout.BATCH_FINGERPRINTS or (can_be_lower and bool(indices))

    def _add_row(self, index: int, digest: int) -> None:
        self._rows_read += 1
        place = len(self._lowest)
        if place == layout.ROW_FINGERPRINTS:
            place = self._lowest.index(self._bound)
        self._lowest[place : place + 1] = [index]
        if len(self._lowest) == layout.ROW_FINGERPRINTS:
            self._bound = max(self._lowest)
        fingerprint = digest and (layout.BATCH_FINGERPRINTS + index) << 32 | digest
        record.words[self._cell + layout.BATCH_FINGERPRINTS + place] = fingerprint
