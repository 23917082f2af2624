"""PyTorch's ``DataLoader``: map-style and iterable, with and without workers."""

from __future__ import annotations

import functools
import sys
from collections import deque

from stallwatch._data.lengths import is_safe_to_ask, length_of
from stallwatch._data.loaders import Pass
from stallwatch._data.steps import count_step
from stallwatch._data.tracking import PASS, watch_next
from stallwatch._guard import Hook, hide_wrapper
from stallwatch._hooks.torch_compiler import run_as_written, uncompiled

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable

HOOK = Hook("DataLoader", communicates=False)

_INDICES = "_stallwatch_indices"
_MOST_AHEAD = 4096
_ITERABLE_KIND = 1


def _is_torchs(sampler: object) -> bool:
    return type(sampler).__module__.startswith("torch.")


def _length(loader: Any) -> tuple[int | None, bool]:
    """Not ``len(loader)``, which arms a warning for an iterable data set."""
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


def _begin(loader: Any, iterator: Any, frame: FrameType) -> None:
    vars(iterator)[PASS] = Pass(loader, frame, *_length(loader))


def _forget_indices(loader: Any) -> None:
    """Persistent workers keep their iterator, and the last pass may have been left early."""
    if getattr(loader, "_iterator", None) is not None:
        vars(loader._iterator).pop(_INDICES, None)


def _watch_iter(real: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(real)
    def __iter__(self: Any) -> Any:
        HOOK.attempt(_forget_indices, self)
        try:
            iterator = real(self)
        except BaseException as error:
            hide_wrapper(error)
            raise
        HOOK.attempt(_begin, self, iterator, sys._getframe())
        return iterator

    return __iter__


def _new_queue(iterator: Any) -> deque[Any]:
    # With workers, indices are drawn some batches ahead.
    state = vars(iterator)
    is_known = iterator._auto_collation and iterator._dataset_kind != _ITERABLE_KIND
    state[_INDICES] = deque(maxlen=_MOST_AHEAD if is_known and state.get("_in_order", 1) else 0)
    return state[_INDICES]  # type: ignore[no-any-return]


def _watch_next_index(real: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def _next_index(self: Any) -> Any:
        try:
            indices = real(self)
        except BaseException as error:
            hide_wrapper(error)
            raise
        queue = self.__dict__.get(_INDICES)
        if queue is None:
            queue = HOOK.attempt(_new_queue, self)
        if queue is not None:
            is_list = type(indices) is list and indices
            is_plain = is_list and type(indices[0]) is type(indices[-1]) is int
            queue.append(indices[:] if is_plain else None)
        return indices

    return _next_index


def _indices_of(iterator: Any) -> Any:
    queue = iterator.__dict__.get(_INDICES)
    return queue.popleft() if queue else None


def install(module: Any) -> None:
    base = module._BaseDataLoaderIter
    next_index = _watch_next_index(base._next_index)
    base.__next__ = run_as_written(watch_next(base.__next__, HOOK, _indices_of))
    base._next_index = run_as_written(next_index)
    module.DataLoader.__iter__ = run_as_written(_watch_iter(module.DataLoader.__iter__))
    uncompiled(count_step)
