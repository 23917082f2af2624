"""Makes room in the record, so that a job can be watched for however long it runs.

Nothing that is in use is recycled. Whoever writes to a cell holds the object that owns it, so an
object that dies when its table lets go of it has no writer, in any thread.
"""

from __future__ import annotations

from _weakref import ref  # weakref itself is slow to import

from stallwatch import _layout as layout
from stallwatch._record import record
from stallwatch._types import Any, Callable

_LIMITS = {"group": layout.MAX_GROUPS // 2, "call": layout.MAX_CALLS * 7 // 8, "frame": 16384}
"""The rest is for what is still in use when these are reached."""
_MOST_BYTES = layout.DEFINITIONS_BYTES * 3 // 4
_REQUESTS_BETWEEN_TRIES = 256

caches: list[Callable[[], object]] = []
"""Each empties a cache that would keep calls, paths or sites alive."""
sweeps: list[Callable[[], None]] = []
"""Each frees some of one table. They run from the last to the first."""
_requests_to_skip = 0


def drop_if_unused(table: dict[Any, Any], key: object) -> bool:
    """Remove an entry, unless something else holds its value too."""
    reference = ref(table.pop(key))
    value = reference()
    if value is not None:
        table[key] = value
    return value is None


def is_crowded(kind: str) -> bool:
    return len(record.definitions[kind]) >= _LIMITS[kind] or record.defined_bytes >= _MOST_BYTES


def _recycle() -> None:
    for step in (*caches, *reversed(sweeps)):
        step()


def make_room() -> None:
    """Recycle if the record is crowded. Call it before defining anything, with the lock held."""
    global _requests_to_skip
    # A signal handler or a finalizer may communicate in the middle of a revision.
    if any(map(is_crowded, _LIMITS)) and not record.words[layout.REVISION] % 2:
        _requests_to_skip -= 1
        if _requests_to_skip < 0:
            record.revise(_recycle)
            _requests_to_skip = _REQUESTS_BETWEEN_TRIES * any(map(is_crowded, _LIMITS))
