"""Measures how much a batch holds, by its shapes alone."""

from __future__ import annotations

from collections import UserDict
from itertools import islice
from math import prod

from stallwatch._types import Any, Iterator

OTHER, ARRAY, SEQUENCE, MAPPING, USER_DICT, DATACLASS, SCALAR = range(7)

_ARRAY_LIBRARIES = ("torch", "numpy", "tensorflow", "jax", "jaxlib", "cupy", "pandas")
_PLAIN = frozenset((int, float, str, bytes))
_PLAIN_SEQUENCES = (list, tuple)
_MOST_FIELDS = 8
_MOST_KEYS = 32
_DEEPEST = 4
_MOST_TYPES = 256
_kinds: dict[type, int] = {}


def kind_of(cls: type) -> int:
    """Classify a type. An object of an unknown one is never touched: its code could do anything."""
    kind = _kinds.get(cls)
    if kind is None:
        libraries = {str(base.__module__).partition(".")[0] for base in cls.__mro__}
        if issubclass(cls, (int, float, str, bytes)):
            kind = SCALAR
        elif issubclass(cls, (list, tuple)):
            kind = SEQUENCE
        elif issubclass(cls, dict):
            kind = MAPPING
        elif issubclass(cls, UserDict):
            kind = USER_DICT
        elif hasattr(cls, "shape") and libraries.intersection(_ARRAY_LIBRARIES):
            kind = ARRAY
        else:
            kind = DATACLASS if hasattr(cls, "__dataclass_fields__") else OTHER
        if len(_kinds) < _MOST_TYPES:
            _kinds[cls] = kind
    return kind


def _fields(batch: Any, kind: int) -> Any:
    if kind == SEQUENCE:
        return batch
    if kind != MAPPING:
        batch = batch.data if kind == USER_DICT else getattr(batch, "__dict__", {})
    return dict.values(batch) if len(batch) <= _MOST_KEYS else islice(batch.values(), _MOST_KEYS)


def _measure_items(batch: Any, depth: int) -> tuple[int, int]:
    """Measure a list with one item for each sample, from a few items, to bound the cost."""
    length = len(batch)
    if type(batch[0]) in _PLAIN:
        return length, length
    some = batch[:: length // _MOST_FIELDS + 1]
    return length, sum(_measure(item, depth + 1)[1] for item in some) * length // len(some)


def _measure(batch: Any, depth: int) -> tuple[int, int]:
    kind = _kinds.get(type(batch)) or kind_of(type(batch))
    if kind == SEQUENCE and depth < _DEEPEST:
        fields = batch
        if len(batch) > _MOST_FIELDS or (
            batch and type(batch[0]) in _PLAIN and type(batch[-1]) is type(batch[0])
        ):
            return _measure_items(batch, depth)
    elif kind == ARRAY:
        fields = (batch,)
    elif kind in (OTHER, SCALAR) or depth == _DEEPEST:
        return 0, 0
    else:
        fields = _fields(batch, kind)
    samples = elements = 0
    for field in fields:
        if _kinds.get(type(field)) == ARRAY or kind == ARRAY:
            shape = field.shape
            if not samples and len(shape):
                samples = shape[0]
            elements += prod(shape)
        else:
            rows, size = _measure(field, depth + 1)
            samples = samples or rows
            elements += size
    return samples, elements


def measure(batch: Any) -> tuple[int, int]:
    """Return a batch's samples and elements, each 0 where that cannot be told."""
    try:
        if type(batch) in _PLAIN_SEQUENCES and len(batch) == 2:
            inputs, targets = batch  # The commonest batch is worth a short cut.
            if _kinds.get(type(inputs)) == ARRAY and type(targets) is type(inputs):
                shape = inputs.shape
                if len(shape) and shape[0]:
                    return int(shape[0]), int(prod(shape) + prod(targets.shape))
        samples, elements = _measure(batch, 0)
        return int(samples), int(elements)
    except Exception:
        return 0, 0


def leaves(batch: Any, depth: int = 0) -> Iterator[Any]:
    """Yield a batch's arrays, and its lists of plain values."""
    kind = kind_of(type(batch))
    if kind == ARRAY or (kind == SEQUENCE and batch and kind_of(type(batch[0])) == SCALAR):
        yield batch
    elif kind not in (OTHER, SCALAR) and depth < _DEEPEST:
        for field in islice(_fields(batch, kind), _MOST_FIELDS):
            yield from leaves(field, depth + 1)
