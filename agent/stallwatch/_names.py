"""Counts operations that pair by name. Names come and go, so their room is reused."""

from __future__ import annotations

import itertools
import os
import zlib

from stallwatch import _layout as layout
from stallwatch import _recycling
from stallwatch._groups import Call, Group
from stallwatch._layout import NAME_CALL, NAME_COMPLETED, NAME_STAMP, WORD
from stallwatch._record import record
from stallwatch._types import TYPE_CHECKING, Any

if TYPE_CHECKING:
    Key = tuple[Group, str, str]

_LOOKS_FOR_A_SINGLE_USE = 64
_MOST_EVICTED = 65536

_cells: dict[Key, int] = {}
_keys: list[Key] = []
_calls: dict[int, Call] = {}
"""By a name's cell, the call that it points to."""
_evicted: dict[Key, int] = {}
"""The counts of names that have lost their room. The ranks compare those."""
_recurring: dict[Call, dict[Any, Any]] = {}
_stamps = itertools.count(1)
_clock_hand = itertools.cycle(range(layout.NAME_COUNT))


def _cell_at(index: int) -> int:
    return layout.NAMES + index * layout.NAME_WORDS


def _fit(name: str) -> bytes:
    text = name.encode("utf-8", "replace").replace(b"\0", b"?")
    if len(text) > layout.NAME_BYTES:
        # The end tells layers apart, and the checksum keeps different names different.
        text = b"%08x~%s" % (zlib.crc32(text), text[9 - layout.NAME_BYTES :])
    return text.ljust(layout.NAME_BYTES, b"\0")


def _evict_one() -> int | None:
    """Free the place of a name that is not pending, if possible of one used only once."""
    words, found = record.words, None
    for looks, index in enumerate(itertools.islice(_clock_hand, layout.NAME_COUNT)):
        cell = _cell_at(index)
        if words[cell] == words[cell + NAME_COMPLETED]:
            found = index
            if words[cell] <= 1 or looks >= _LOOKS_FOR_A_SINGLE_USE:
                break
    if found is not None:
        count = words[_cells.pop(_keys[found])]
        if count > 1:
            _forget_recurring()
        if count:
            _keep_evicted(_keys[found], count)
    return found


def _keep_evicted(key: Key, count: int) -> None:
    if len(_evicted) >= _MOST_EVICTED:
        for oldest in list(_evicted)[: _MOST_EVICTED // 2]:
            del _evicted[oldest]
    _evicted[key] = count


def _add(key: Key) -> int:
    with record.lock:
        index = len(_keys) if len(_keys) < layout.NAME_COUNT else _evict_one()
        count = _evicted.pop(key, 0)
        if index is None:
            key[0].mark_inexact()
            _keep_evicted(key, count + 1)
            record.reserve(layout.NAMES, (layout.NAME_COUNT + 1) * layout.NAME_WORDS * WORD)
            record.words[_cell_at(layout.NAME_COUNT)] = 0  # So that no cache takes it.
            return _cell_at(layout.NAME_COUNT)
        record.reserve(layout.NAMES, (index + 1) * layout.NAME_WORDS * WORD)
        _keys[index : index + 1] = [key]
        cell = _cells[key] = _cell_at(index)
        record.words[cell] = record.words[cell + NAME_COMPLETED] = count
        record.write((cell + layout.NAME_TEXT) * WORD, _fit(key[2]))
        record.words[layout.NAMES_USED] = len(_keys)
        return cell


def note_in_history(call: Call) -> None:
    words, own = record.words, call.cell
    if own != call.group.latest or words[own] == words[own + layout.CALL_COMPLETED]:
        call.group.append_to_history(own)


def submit(call: Call, op: str, name: str) -> int:
    """Count it, and return the cell that ``complete`` and ``_waits.begin`` take."""
    key = (call.group, op, name)
    cell = _cells.get(key) or _add(key)
    words = record.words
    if words[cell + NAME_CALL] != call.cell and words[cell] > 1:
        _forget_recurring()
    words[cell + NAME_CALL] = call.cell
    _calls[cell] = call
    words[cell + NAME_STAMP] = next(_stamps)
    words[cell] += 1
    note_in_history(call)
    call.submit()
    return cell


def submit_again(call: Call, cells: list[int]) -> None:
    """Do as ``submit`` for each of ``cells``, which must all be among ``recurring(call)``."""
    words = record.words
    for cell in cells:
        words[cell] += 1
    note_in_history(call)
    words[call.cell] = number = next(call.submissions) + len(cells) - 1
    call.submissions = itertools.count(number + 1)


def recurring(call: Call) -> dict[Any, Any]:
    """Return a cache for the cells of names that ``call`` has submitted more than once.

    It is emptied when one of them may mean something else.
    """
    return _recurring.setdefault(call, {})


def _forget_recurring() -> None:
    while _recurring:
        _recurring.popitem()[1].clear()


def complete(call: Call, cell: int) -> None:
    record.words[cell + NAME_COMPLETED] += 1
    call.complete()


def complete_all(call: Call, cells: list[int]) -> None:
    words = record.words
    for cell in cells:
        words[cell + NAME_COMPLETED] += 1
    count_completions(call, len(cells))


def count_completions(call: Call, count: int) -> None:
    record.words[call.cell + layout.CALL_COMPLETED] = number = next(call.completions) + count - 1
    call.completions = itertools.count(number + 1)


def withdraw(call: Call, cells: list[int]) -> None:
    """Subtract names that were counted in advance, and then never submitted."""
    _forget_recurring()
    words = record.words
    for cell in cells:
        words[cell] -= 1
    words[call.cell] -= len(cells)
    call.submissions = itertools.count(words[call.cell] + 1)


def reset_counts(group: Group, keep_pending: bool = True) -> None:
    """Zero the counts of a group's names. After a join, uneven ranks are level again."""
    _forget_recurring()
    for key in [key for key in _evicted if key[0] is group and key[1] != "join"]:
        del _evicted[key]
    words = record.words
    for (owner, op, _), cell in list(_cells.items()):
        if owner is group and op != "join":
            pending = words[cell] - words[cell + NAME_COMPLETED] if keep_pending else 0
            words[cell + NAME_COMPLETED] = 0
            words[cell] = pending


def _forget_names() -> None:
    _forget_recurring()
    for table in (_cells, _keys, _calls, _evicted):
        table.clear()


_recycling.caches.append(_forget_recurring)
os.register_at_fork(after_in_child=_forget_names)
