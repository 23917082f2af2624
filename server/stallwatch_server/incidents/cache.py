"""Keeps those who poll a large job from taking the time that its reports need."""

import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_REST = 20
_CHEAP_S = 0.02


class Thrifty(Generic[T]):
    """A list that is made only when asked for, and remade the more seldom the more that costs."""

    def __init__(self) -> None:
        self.clear()

    @property
    def is_set(self) -> bool:
        return self._make is not None or bool(self._made)

    def clear(self) -> None:
        self._make: Callable[[], list[T]] | None = None
        self._made: list[T] = []
        self._good_until = 0.0

    def set(self, make: Callable[[], list[T]]) -> None:
        self._make = make

    def get(self, is_final: bool = False) -> list[T]:
        began = time.monotonic()
        if self._make and (is_final or began >= self._good_until):
            cpu_s = time.thread_time()
            self._made, self._make = self._make(), None
            cpu_s = time.thread_time() - cpu_s
            self._good_until = began + _REST * cpu_s if cpu_s > _CHEAP_S else 0.0
        return self._made
