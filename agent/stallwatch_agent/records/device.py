"""Reads a record's queue, to find where a rank's device stands.

A host runs ahead of its device. What it has submitted behind an operation that is still pending
has not arrived, so a ledger leaves it out, as if the host had blocked there.
"""

import struct
from collections import Counter
from typing import NamedTuple

from stallwatch import _layout as layout
from stallwatch_agent.records.entries import LARGEST_COUNT, CallEntry
from stallwatch_agent.records.reader import RecordReader

_ENTRY = struct.Struct(f"{layout.ENTRY_WORDS}q")


class QueueEntry(NamedTuple):
    position: int
    call: CallEntry
    target: int
    steps: int
    size: int
    awaited_at: int
    state: int

    @property
    def cell(self) -> int:
        return self.call.key

    @property
    def number(self) -> int:
        return self.target >> layout.CELL_BITS


def is_in_device_call(record: RecordReader, slot: int) -> bool:
    """Say whether a thread is held inside a call of a device's backend, as in a barrier."""
    call = record.calls.get(record.word(slot + layout.SLOT_TARGET) & layout.CELL_MASK)
    return call is not None and record.groups[call.group].on_device


def sync_start_ns(record: RecordReader, slot: int) -> int:
    return max(record.word(layout.SYNC_STARTS + record.slots().index(slot)), 0)


def driving_slot(record: RecordReader, living: list[int]) -> int:
    """Pick the thread that gives the device its work: the one that trains, while it lives."""
    if (slot := record.training_slot()) in living:
        return slot
    waiting = (s for s in living if sync_start_ns(record, s) or is_in_device_call(record, s))
    return next(waiting, layout.SLOTS)


def _read_entries(record: RecordReader) -> list[QueueEntry]:
    length = record.count(layout.QUEUE_LENGTH)
    if not length or record.is_off("communication"):
        return []
    ring = record.read(layout.QUEUE, layout.QUEUE_ENTRIES * layout.ENTRY_WORDS)
    entries = []
    for position in range(max(length - layout.QUEUE_ENTRIES + 2, 1), length + 1):
        target, *words = _ENTRY.unpack_from(ring, position % layout.QUEUE_ENTRIES * _ENTRY.size)
        call = record.calls.get(target & layout.CELL_MASK)
        is_sound = call and target > 0 and min(words) >= 0 and max(words) <= LARGEST_COUNT
        if call and is_sound and record.groups[call.group].on_device:
            entries.append(QueueEntry(position, call, target, *words))
    return entries


class DeviceQueue:
    def __init__(self, record: RecordReader, living: list[int]) -> None:
        entries = _read_entries(record)
        head_position = record.count(layout.QUEUE_HEAD)
        head = next((each for each in entries if each.position == head_position), None)
        end = max(head.awaited_at, head.position) if head else LARGEST_COUNT
        arrived = [each for each in entries if each.position <= end]
        behind = entries[len(arrived) :]

        self.held_back = Counter(each.cell for each in behind)
        self.held_back_in: Counter[int] = Counter()
        """For each group that has any, how many of them are collectives."""
        for each in behind:
            self.held_back_in[each.call.group] += each.call.ordered
        ordered = [each for each in arrived if each.call.ordered]
        self.collectives = {(each.call.group, each.number): each for each in ordered}
        self.latest_number = {each.cell: each.number for each in ordered}

        slot = driving_slot(record, living)
        waits_on_host = record.word(slot) and not is_in_device_call(record, slot)
        self.slot = None if waits_on_host else slot
        """That of the thread which is shown to wait for ``pending``."""
        awaited = [each for each in arrived if each.awaited_at and each.state != layout.COMPLETE]
        pending = [each for each in awaited if head and each.state == layout.PENDING]
        self.pending = [each.target for each in pending[: 1 + layout.MORE_TARGETS]]
        unknown = [each for each in awaited if not (head and each.state == layout.PENDING)]
        self.unconfirmed = [] if waits_on_host else _telling(unknown)


def _telling(entries: list[QueueEntry]) -> list[int]:
    """Keep the latest message of each peer, and the collectives that a history holds."""
    kept: Counter[object] = Counter()
    targets = []
    for each in reversed(entries):
        call = each.call
        lane = call.group if call.ordered else (call.group, call.needs, call.peer)
        kept[lane] += 1
        if kept[lane] <= (layout.RING_LENGTH - 1 if call.ordered else 1):
            targets.append(each.target)
    return targets[::-1]
