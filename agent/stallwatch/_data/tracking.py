"""Implements ``stallwatch.track``, and intercepts every watched iterator's ``__next__``."""

from __future__ import annotations

import sys
from _thread import _local
from functools import lru_cache

from stallwatch._attached import Attached
from stallwatch._data.batches import ARRAY, kind_of
from stallwatch._data.lengths import is_safe_to_ask, length_of
from stallwatch._data.loaders import Pass
from stallwatch._guard import Hook, Invocation
from stallwatch._types import Any, Callable, FrameType, Steps

HOOK = Hook("stallwatch.track", "steps")
passes = Attached()
"""The ``Pass`` of each watched iterator."""

_EXACT = (type(iter([0])), type(iter((0,))), type(iter(range(0))))


class _Reading(_local):
    wrapper: Any = None
    """The loader that wraps others, and that this thread is inside of."""


reading = _Reading()


def next_batch(invocation: Invocation, indices_of: Callable[[Any], Any] | None = None) -> Steps:
    """Intercept ``__next__``, to time and measure a batch. ``indices_of`` takes the iterator."""
    iterator = invocation.args[0]
    current, wrapper = passes.get(id(iterator)), reading.wrapper
    if current is None or current.is_wrapped or wrapper is not None:
        yield
        if not isinstance(invocation.error, StopIteration):
            indices = indices_of and indices_of(iterator)
            if wrapper is not None:
                wrapper.has_read(indices)
    else:
        current.batch_requested()
        yield
        if invocation.error is None:
            current.batch_received(invocation.result, indices_of and indices_of(iterator))
        elif isinstance(invocation.error, StopIteration):
            current.exhausted()
        elif indices_of:
            indices_of(iterator)  # They are those of the batch that failed.


def _new_pass(holder: object, batches: Any, iterator: Any, frame: FrameType | None) -> Pass:
    if type(iterator) in _EXACT:
        return Pass(holder, frame, iterator.__length_hint__(), trusted=True)
    length = length_of(batches) if is_safe_to_ask(batches) else None
    return Pass(holder, frame, length, trusted=kind_of(type(batches)) == ARRAY)


class _Iterator:
    def __init__(self, iterator: Any) -> None:
        self._stallwatch_iterator = iterator

    def __iter__(self) -> Any:
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stallwatch_iterator"), name)

    __next__ = HOOK.intercept(lambda self: next(self._stallwatch_iterator), next_batch)


class _Tracked:
    """Stands in for its source, and is copied and pickled as that."""

    def __init__(self, batches: Any) -> None:
        self._stallwatch_batches = batches
        self._stallwatch_iterator: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stallwatch_batches"), name)

    def __reduce__(self) -> Any:
        from operator import getitem

        return getitem, ((self._stallwatch_batches,), 0)

    def __bool__(self) -> bool:
        return bool(self._stallwatch_batches)

    def __iter__(self) -> Any:
        if self._stallwatch_iterator is not None:
            return self._stallwatch_iterator
        batches = self._stallwatch_batches
        watched = iterator = iter(batches)
        if id(iterator) not in passes:
            watched = _Iterator(iterator)
            passes.put(watched, HOOK.attempt(_new_pass, self, batches, iterator, sys._getframe()))
        if iterator is batches and not hasattr(type(batches), "__len__"):
            self._stallwatch_iterator = watched  # A stream goes on where it was left.
        return watched


def _next(self: _Tracked) -> Any:
    if self._stallwatch_iterator is None:
        self._stallwatch_iterator = iter(self)
    return next(self._stallwatch_iterator)


_PASSED_ON: dict[str, Callable[..., Any]] = {
    "__len__": lambda self: len(self._stallwatch_batches),
    "__getitem__": lambda self, key: self._stallwatch_batches[key],
    "__next__": _next,
}


@lru_cache(maxsize=None)
def _class_with(*methods: str) -> type:
    return type("Tracked", (_Tracked,), {name: _PASSED_ON[name] for name in methods})


def tracked(batches: Any) -> Any:
    """Wrap ``batches`` in an object with the same methods, which libraries such as tqdm try."""
    cls = type(batches)
    if not hasattr(cls, "__iter__") and not hasattr(cls, "__getitem__"):
        return batches  # The job gets the error that it would get unwatched.
    return _class_with(*(name for name in _PASSED_ON if hasattr(cls, name)))(batches)
