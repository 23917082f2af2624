"""Counts the batches of PyTorch's ``DataLoader``, of either kind, with or without workers."""

from __future__ import annotations

from collections import deque

from stallwatch._attached import Attached
from stallwatch._data.lengths import is_safe_to_ask, length_of
from stallwatch._data.loaders import Pass
from stallwatch._data.steps import count_step
from stallwatch._data.tracking import next_batch, passes
from stallwatch._guard import Hook, Invocation
from stallwatch._hooks.torch_compiler import run_as_written, uncompiled
from stallwatch._types import Any, Steps

HOOK = Hook("DataLoader", "steps", run_as_written)

_MOST_AHEAD = 4096
_ITERABLE_KIND = 1
_indices = Attached()
"""Of each iterator, those of the batches that it has yet to hand out."""


def _is_torchs(sampler: object) -> bool:
    return type(sampler).__module__.startswith("torch.")


def _length(loader: Any) -> tuple[int | None, bool]:
    """Return a loader's length and whether it is exact. ``len(loader)`` could arm a warning."""
    if loader._dataset_kind == _ITERABLE_KIND:
        samples = length_of(loader.dataset) if is_safe_to_ask(loader.dataset) else None
        size = loader.batch_size or 1
        if samples is None:
            return None, False
        return (samples // size if loader.drop_last else -(-samples // size)), False
    sampler = loader._index_sampler
    inner = getattr(sampler, "sampler", sampler) if _is_torchs(sampler) else sampler
    if not _is_torchs(inner) and not is_safe_to_ask(inner):
        return None, False
    # A sampler that forms batches by itself can often only estimate their number.
    return length_of(sampler), _is_torchs(sampler) or type(sampler) in (list, tuple, range)


def _iterate(invocation: Invocation) -> Steps:
    loader = invocation.args[0]
    # Persistent workers keep their iterator, and the last pass may have been left early.
    _indices.pop(id(getattr(loader, "_iterator", None)), None)
    yield
    if invocation.error is None:
        passes.put(invocation.result, Pass(loader, invocation.frame, *_length(loader)))


def _next_index(invocation: Invocation) -> Steps:
    """Queue a batch's indices. With workers, they are drawn some batches ahead."""
    yield
    iterator, indices = invocation.args[0], invocation.result
    queue = _indices.get(id(iterator))
    if queue is None:
        is_known = iterator._auto_collation and iterator._dataset_kind != _ITERABLE_KIND
        is_known = is_known and vars(iterator).get("_in_order", True)
        queue = _indices.put(iterator, deque(maxlen=_MOST_AHEAD if is_known else 0))
    if invocation.error is None:
        is_list = type(indices) is list and indices
        is_plain = is_list and type(indices[0]) is type(indices[-1]) is int
        queue.append(indices[:] if is_plain else None)


def _indices_of(iterator: Any) -> Any:
    queue = _indices.get(id(iterator))
    return queue.popleft() if queue else None


def install(module: Any) -> None:
    HOOK.wrap(module._BaseDataLoaderIter, "__next__", lambda each: next_batch(each, _indices_of))
    HOOK.wrap(module._BaseDataLoaderIter, "_next_index", _next_index)
    HOOK.wrap(module.DataLoader, "__iter__", _iterate)
    uncompiled(count_step)
