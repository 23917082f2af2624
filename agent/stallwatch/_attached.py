"""Keeps what the probe knows of the job's objects beside them, and out of their attributes."""

from __future__ import annotations

from _weakref import ref  # weakref itself is slow to import

from stallwatch._types import Any


class Attached(dict):  # type: ignore[type-arg]
    """A table keyed by an object's ``id``, whose entry goes when that object does."""

    def __init__(self) -> None:
        self._references: dict[int, object] = {}

    def put(self, owner: object, value: Any) -> Any:
        key, references = id(owner), self._references
        references[key] = ref(owner, lambda _: (self.pop(key, None), references.pop(key, None)))
        self[key] = value
        return value
