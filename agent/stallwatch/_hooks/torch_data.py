"""Counts the batches of PyTorch's ``DataLoader``, and of its subclasses."""

from __future__ import annotations

from collections import deque

from stallwatch._attached import Attached
from stallwatch._data.lengths import is_safe_to_ask, length_of
from stallwatch._data.steps import count_step
from stallwatch._data.tracking import next_batch
from stallwatch._data.wrappers import Loaders
from stallwatch._guard import Hook, Invocation
from stallwatch._hooks.torch_compiler import run_as_written, uncompiled
from stallwatch._types import Any, Iterator, Steps

HOOK = Hook("DataLoader", "steps", run_as_written)
loaders = Loaders(HOOK)

_MOST_AHEAD = 4096
_ITERABLE_KIND = 1
_SAMPLER_LIBRARIES = ("torch.", "torchdata.", "accelerate.")
_indices = Attached()
"""Of each iterator, those of the batches that it has yet to hand out."""


def _is_librarys(sampler: object) -> bool:
    return type(sampler).__module__.startswith(_SAMPLER_LIBRARIES)


def _inner_samplers(sampler: object) -> Iterator[object]:
    """Yield a sampler, and those that it asks for their lengths."""
    yield sampler
    fields = getattr(sampler, "__dict__", {}) if _is_librarys(sampler) else {}
    if (inner := fields.get("batch_sampler", fields.get("sampler"))) is not None:
        yield from _inner_samplers(inner)


def loader_length(loader: Any) -> tuple[int | None, bool]:
    """Return a loader's length and whether it is exact. ``len(loader)`` could arm a warning."""
    if loader._dataset_kind == _ITERABLE_KIND:
        samples = length_of(loader.dataset) if is_safe_to_ask(loader.dataset) else None
        size = loader.batch_size or 1
        if samples is None:
            return None, False
        return (samples // size if loader.drop_last else -(-samples // size)), False
    *outer, inner = _inner_samplers(loader._index_sampler)
    if not _is_librarys(inner) and not is_safe_to_ask(inner):
        return None, False
    # A sampler that forms batches by itself can often only estimate their number.
    is_batched = any("sampler" in vars(each) for each in outer)
    is_exact = is_batched or _is_librarys(inner) or type(inner) in (list, tuple, range)
    return length_of(loader._index_sampler), is_exact


def _length(loader: Any, iterator: Any, _: object) -> tuple[int | None, bool]:
    if isinstance(iterator, loaders.counted):
        length, is_exact = loader_length(loader)
        return length and max(length - iterator._num_yielded, 0), is_exact  # It may be resumed.
    if type(loader).__len__.__module__.startswith("torch."):
        return loader_length(loader)[0], False
    return length_of(loader) if is_safe_to_ask(loader) else None, False


def _watch_subclass(invocation: Invocation) -> None:
    """Find a subclass as an instance is set up. Some never call ``DataLoader.__init__``."""
    owner = next(cls for cls in type(invocation.args[0]).__mro__ if "__iter__" in vars(cls))
    if hasattr(owner, "_get_iterator"):  # A mixin may serve other classes too.
        loaders.watch(owner, _length)


def _reset(invocation: Invocation) -> None:
    """Persistent workers keep their iterator, and the last pass may have been left early."""
    _indices.pop(id(invocation.args[0]), None)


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
    HOOK.wrap(module._BaseDataLoaderIter, "_reset", _reset)
    HOOK.wrap(module.DataLoader, "__setattr__", _watch_subclass)
    loaders.counted = (module._BaseDataLoaderIter,)
    loaders.watch(module.DataLoader, _length)
    uncompiled(count_step)
