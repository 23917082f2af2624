"""Records what each thread is blocked on, and for how long it has been in all."""

from __future__ import annotations

import os
from _thread import _local, get_native_id
from time import monotonic_ns

from stallwatch import _layout as layout
from stallwatch import _threads
from stallwatch._layout import SLOT_MORE, SLOT_WAITED_NS
from stallwatch._record import record
from stallwatch._types import Any, Sequence, Steps

_owners: list[Any] = []
"""The ``Thread`` of each slot. ``None`` stands for the main thread."""
_waited_at_read: dict[int, int] = {}


def _claim_slot() -> int:
    thread = _threads.side_thread()
    with record.lock:
        record.reserve(layout.SLOTS, (layout.CELLS - layout.SLOTS) * layout.WORD)
        if not _owners:
            _owners.append(None)
        index = 0
        if thread is not None:
            alive = _threads.side_threads()
            ended = (
                i for i, own in enumerate(_owners) if own and alive.get(own.ident or 0) is not own
            )
            index = next(ended, len(_owners))
            if index < layout.SLOT_COUNT:
                _owners[index : index + 1] = [thread]
            else:
                record.words[layout.THREADS_UNSEEN] = 1
        slot = layout.SLOTS + index * layout.SLOT_WORDS
        record.words[slot + layout.SLOT_THREAD] = get_native_id() if index else 0
        record.words[layout.SLOTS_USED] = len(_owners)
        return slot


class _Current(_local):
    slot = 0
    borrowed = 0
    """Of a framework's own thread: the slot that holds its latest wait."""


current = _Current()
_lent = 0
"""The slot of the thread that a framework's own threads work for, once that is known."""


def lend_slot() -> None:
    """Take the waits of a framework's own threads as this thread's, as in a backward pass."""
    global _lent
    if not current.borrowed:
        _lent = current.slot or _lent


def own_slot() -> int:
    """Return the calling thread's slot. Having one marks it as a thread that can communicate."""
    slot = current.slot
    if not slot:
        if current.borrowed or (_lent and _is_frameworks_thread()):
            current.borrowed = current.borrowed or _lent
            return _lent
        slot = current.slot = _claim_slot()
    return slot


def _is_frameworks_thread() -> bool:
    return get_native_id() != os.getpid() and _threads.side_thread() is None


def is_training_thread() -> bool:
    return current.slot == record.words[layout.TRAINING_SLOT] != 0


def is_helper_thread() -> bool:
    """Say whether the calling thread is a side thread that has never communicated."""
    return not current.slot and _threads.side_thread() is not None


def begin(target: int, more: Sequence[int] = (), any_of: bool = False) -> int:
    """Say that this thread is about to block. Pass the result to ``end``."""
    slot = current.slot
    if not slot:
        slot = own_slot()
        current.borrowed = current.borrowed and slot
    words = record.words
    if more:
        if any_of and len(more) > layout.MORE_TARGETS:
            return monotonic_ns()  # Naming only some would claim too much.
        more = more[: layout.MORE_TARGETS]
        for offset, other in enumerate(more, layout.SLOT_TARGETS):
            words[slot + offset] = other
        words[slot + SLOT_MORE] = -len(more) if any_of else len(more)
    words[slot] = target
    return monotonic_ns()


def end(began: int) -> None:
    slot = current.slot or current.borrowed or own_slot()
    words = record.words
    words[slot] = words[slot + SLOT_MORE] = 0
    words[slot + SLOT_WAITED_NS] += monotonic_ns() - began


def blocked(*targets: int, any_of: bool = False) -> Steps:
    """Show this thread as waiting for ``targets``, if there are any, during an intercepted call."""
    began = targets and begin(targets[0], targets[1:], any_of)
    yield
    if began:
        end(began)


def syncing(reads_results: bool) -> Steps:
    """Show this thread as waiting for its device during an intercepted call.

    Unless it has communicated since it last read results, it waits for its own work alone, and
    that time is not counted as waited.
    """
    slot, words = current.slot or current.borrowed, record.words
    start = layout.SYNC_STARTS + (slot - layout.SLOTS) // layout.SLOT_WORDS
    if not slot or words[start]:
        return
    began = words[start] = monotonic_ns()
    yield
    words = record.words
    words[start] = 0
    if not reads_results or words[slot + SLOT_WAITED_NS] != _waited_at_read.get(slot):
        words[slot + SLOT_WAITED_NS] += monotonic_ns() - began
        if reads_results:
            _waited_at_read[slot] = words[slot + SLOT_WAITED_NS]
            words[layout.SYNCS] += 1


def abandon_main_wait() -> bool:
    """Clear a wait that an exception cut short, and say whether there was one."""
    if not _owners or not record.words[layout.SLOTS]:
        return False
    record.words[layout.SLOTS] = 0
    return True


def _forget_threads() -> None:
    global _lent
    _owners.clear()
    current.slot = current.borrowed = _lent = 0


os.register_at_fork(after_in_child=_forget_threads)
