"""Counts the batches of a loader that wraps others where the loop takes them.

A wrapper may read ahead, skip or split batches, so the loaders inside it are not counted.
"""

from __future__ import annotations

from collections import deque
from types import FunctionType

from stallwatch._attached import Attached
from stallwatch._data.loaders import Pass
from stallwatch._data.tracking import next_batch, passes, reading
from stallwatch._guard import Hook, Invocation, note
from stallwatch._replacing import Proxy, hide_probe_frames, replace
from stallwatch._types import Any, Callable, Function, Steps

_MOST_AHEAD = 1
_GENERATOR_FLAG = 0x20
_BUILT_IN = ("builtins", "itertools")
_wrappers = Attached()
"""The ``_Wrapper`` of each iterator."""


class _Wrapper:
    def __init__(self) -> None:
        self.opened: list[Pass] | None = []
        """The passes that its ``__iter__`` begins, while that runs."""
        self.indices: deque[list[int] | None] | None = deque()
        """Of the batches that it has read and not handed on, while it hands on each in turn."""

    def has_read(self, indices: list[int] | None) -> None:
        if self.indices is not None:
            self.indices.append(indices)
            if len(self.indices) > _MOST_AHEAD + 1:
                self.indices = None

    def next_indices(self, _: object) -> list[int] | None:
        return self.indices.popleft() if self.indices else None


def _next(invocation: Invocation) -> Steps:
    if wrapper := _wrappers.get(id(invocation.args[0])):
        counting = next_batch(invocation, wrapper.next_indices)
        next(counting, None)
        outer, reading.wrapper = reading.wrapper, wrapper
        try:
            yield
        finally:
            reading.wrapper = outer
        next(counting, None)


class Loaders:
    """Watches the classes of a library's loaders, and the iterators that they return."""

    def __init__(self, hook: Hook) -> None:
        self._hook = hook
        self.counted: Any = ()
        """Iterators whose ``__next__`` has a hook of its own."""

        class StandIn(Proxy):
            """Replaces a generator, or another iterator whose class cannot be changed."""

            __slots__ = ()
            OWN = ("real", "__iter__", "__next__")
            __next__ = hook.intercept(lambda self: next(self.real), _next)

            def __iter__(self) -> Any:
                return self

        self._stand_in = StandIn

    def watch(
        self,
        cls: type,
        length: Callable[[Any, Any, list[Pass]], tuple[int | None, bool]],
        splits_batches: bool = False,
    ) -> None:
        """Intercept ``cls.__iter__``.

        ``length`` takes the loader, its iterator and the passes that were begun for that. It
        returns the number of batches to come, and whether that is trusted.
        """

        def iterate(invocation: Invocation) -> Steps:
            outer, reading.wrapper = reading.wrapper, _Wrapper()
            try:
                yield
            finally:
                wrapper, reading.wrapper = reading.wrapper, outer
            loader, iterator = invocation.args[0], invocation.result
            opened, wrapper.opened = wrapper.opened, None
            if splits_batches:
                wrapper.indices = None
            if invocation.error is not None:
                return
            if self._follow(iterator, wrapper) and hasattr(loader, "__weakref__"):
                current = Pass(loader, invocation.frame, *length(loader, iterator, opened))
                opened = [passes.put(iterator, current)]
            elif not opened:
                note(f"the batches of {type(loader).__name__}: use stallwatch.track")
            for each in opened:
                each.is_wrapped = outer is not None
            if outer is not None and outer.opened is not None:
                outer.opened += opened

        def wrap(real: Function) -> Function:
            def start(*args: Any, **kwargs: Any) -> Any:
                iterator = real(*args, **kwargs)
                is_fixed = type(iterator).__module__ in _BUILT_IN and hasattr(iterator, "__next__")
                return self._stand_in(iterator) if is_fixed else iterator

            watched = self._hook.intercept(start, iterate)

            def generate(*args: Any, **kwargs: Any) -> Any:
                try:
                    return (yield from watched(*args, **kwargs))
                except BaseException as error:
                    hide_probe_frames(error)
                    raise

            return generate if real.__code__.co_flags & _GENERATOR_FLAG else watched

        if isinstance(vars(cls).get("__iter__"), FunctionType):
            replace(cls, "__iter__", wrap)

    def _follow(self, iterator: object, wrapper: _Wrapper) -> bool:
        """See to it that the iterator's ``__next__`` is intercepted, and say whether it is."""
        cls = type(iterator)
        if issubclass(cls, self.counted):
            return True
        owner = next((each for each in cls.__mro__ if "__next__" in vars(each)), object)
        if not isinstance(vars(owner).get("__next__"), FunctionType) or not cls.__weakrefoffset__:
            return False
        self._hook.wrap(owner, "__next__", _next)
        _wrappers.put(iterator, wrapper)
        return True
