"""PyTorch's ``DataLoader``: map-style and iterable, with and without workers."""

from __future__ import annotations

from collections import deque

from stallwatch._attached import Attached
from stallwatch._data.lengths import is_safe_to_ask, length_of
from stallwatch._data.loaders import Pass
from stallwatch._data.steps import count_step
from stallwatch._data.tracking import passes, watch_next
from stallwatch._guard import Hook, hide_wrapper
from stallwatch._hooks.torch_compiler import run_as_written, uncompiled
from stallwatch._replacing import around, replace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable

    from stallwatch._replacing import Arguments, Options

HOOK = Hook("DataLoader", "steps")

_MOST_AHEAD = 4096
_ITERABLE_KIND = 1
_indices = Attached()
"""Of each iterator, those of the batches that it has yet to hand out."""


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


def _asked_to_iterate(arguments: Arguments, options: Options, frame: FrameType | None) -> Any:
    # Persistent workers keep their iterator, and the last pass may have been left early.
    _indices.pop(id(getattr(arguments[0], "_iterator", None)), None)
    return arguments[0], frame


def _begin(asked: Any, iterator: Any, error: BaseException | None) -> None:
    loader, frame = asked
    if error is None:
        passes.put(iterator, Pass(loader, frame, *_length(loader)))


def _new_queue(iterator: Any) -> Any:
    # With workers, indices are drawn some batches ahead.
    is_known = iterator._auto_collation and iterator._dataset_kind != _ITERABLE_KIND
    is_known = is_known and vars(iterator).get("_in_order", True)
    return _indices.put(iterator, deque(maxlen=_MOST_AHEAD if is_known else 0))


def _watch_next_index(real: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def _next_index(self: Any) -> Any:
        try:
            indices = real(self)
        except BaseException as error:
            hide_wrapper(error)
            raise
        queue = _indices.get(id(self))
        if queue is None:
            queue = HOOK.attempt(_new_queue, self)
        if queue is not None:
            is_list = type(indices) is list and indices
            is_plain = is_list and type(indices[0]) is type(indices[-1]) is int
            queue.append(indices[:] if is_plain else None)
        return indices

    return _next_index


def _indices_of(iterator: Any) -> Any:
    queue = _indices.get(id(iterator))
    return queue.popleft() if queue else None


def install(module: Any) -> None:
    base = module._BaseDataLoaderIter
    replace(base, "__next__", lambda real: run_as_written(watch_next(real, HOOK, _indices_of)))
    replace(base, "_next_index", lambda real: run_as_written(_watch_next_index(real)))
    watch_iter = around(HOOK, _asked_to_iterate, _begin)
    replace(module.DataLoader, "__iter__", lambda real: run_as_written(watch_iter(real)))
    uncompiled(count_step)
