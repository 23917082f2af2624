"""``stallwatch.track``, and the wrapper that every watched iterator's ``__next__`` gets."""

from __future__ import annotations

import sys
from functools import lru_cache

from stallwatch._attached import Attached
from stallwatch._data.batches import ARRAY, kind_of
from stallwatch._data.lengths import is_safe_to_ask, length_of
from stallwatch._data.loaders import Pass
from stallwatch._guard import Hook, hide_wrapper

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable

HOOK = Hook("stallwatch.track", "steps")
passes = Attached()
"""The ``Pass`` of each watched iterator."""

_EXACT = (type(iter([0])), type(iter((0,))), type(iter(range(0))))


def watch_next(
    real: Callable[[Any], Any], hook: Hook, indices_of: Callable[[Any], Any] | None = None
) -> Callable[[Any], Any]:
    def __next__(self: Any) -> Any:
        current = passes.get(id(self)) if hook.on else None
        if current is not None:
            try:  # Written out, since this is the hot path.
                current.asked()
            except Exception as error:
                hook.fail(error)
                current = None
        try:
            batch = real(self)
        except BaseException as error:
            if current is not None and isinstance(error, StopIteration):
                hook.attempt(current.ran_out)
            elif current is not None and indices_of:
                hook.attempt(indices_of, self)  # They are those of the batch that failed.
            hide_wrapper(error)
            raise
        if current is not None:
            try:
                current.handed(batch, indices_of and indices_of(self))
            except Exception as error:
                hook.fail(error)
        return batch

    return __next__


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

    def _stallwatch_next(self) -> Any:
        try:
            return next(self._stallwatch_iterator)
        except BaseException as error:
            hide_wrapper(error)
            raise

    __next__ = watch_next(_stallwatch_next, HOOK)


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
    """It can do what ``batches`` can, since libraries such as tqdm try."""
    cls = type(batches)
    if not hasattr(cls, "__iter__") and not hasattr(cls, "__getitem__"):
        return batches  # The job gets the error that it would get unwatched.
    return _class_with(*(name for name in _PASSED_ON if hasattr(cls, name)))(batches)
