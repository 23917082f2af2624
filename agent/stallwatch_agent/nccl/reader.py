"""Reads the record that ``plugin.c`` keeps for one process."""

import os
import struct
from typing import NamedTuple

from stallwatch_agent.records.entries import LARGEST_COUNT
from stallwatch_agent.records.reader import DamagedRecord
from stallwatch_agent.wire.base import MAX_RANKS
from stallwatch_agent.wire.nccl import MAX_COMMUNICATORS, Communicator, Operation, Peer

SUFFIX = ".nccl"

_MAGIC = 0x316C63636E7773
_COMMUNICATORS, _OPERATIONS, _PEERS = 256, 1024, 256
_HEAD, _COMMUNICATOR = struct.Struct("5Q"), struct.Struct("11Q")
_ENTRY, _PEER = struct.Struct("5Q"), struct.Struct("6Q")
_TABLES_AT = _HEAD.size + _COMMUNICATORS * _COMMUNICATOR.size
_PEERS_AT = _OPERATIONS * _ENTRY.size
_TABLES_BYTES = _PEERS_AT + _PEERS * _PEER.size
_OPEN = 2
_FUNCTIONS = (
    *("collective", "send", "recv", "all_reduce"),
    *("all_gather", "reduce_scatter", "broadcast", "reduce"),
)
_RECENT, _PENDING = 16, 32


class _Counts(NamedTuple):
    state: int
    id: int
    size: int
    rank: int
    collectives: int
    enqueued: int
    launches: int
    running_launch: int
    kernels_started: int
    kernels_finished: int
    steps: int


class _Entry(NamedTuple):
    status: int
    launch: int
    number: int
    bytes: int
    what: int

    @property
    def started(self) -> int:
        return self.status >> 8 & 0xFF

    def is_unfinished(self, running_launch: int) -> bool:
        return self.launch >= running_launch and not 0 < self.started <= self.status & 0xFF

    def operation(self) -> Operation:
        name = _FUNCTIONS[self.what % len(_FUNCTIONS)]
        number, size, peer = _count(self.number), _count(self.bytes), self.what >> 8
        return Operation(name, number, size, peer % MAX_RANKS, self.started > 0)


def _count(word: int) -> int:
    return min(word, LARGEST_COUNT)


class NcclRecord:
    def __init__(self, path: str) -> None:
        self.path = path
        self.pid = self.namespace = 0
        self.status: int | None = None
        """What the process has passed to ``exit``."""
        self._communicators: dict[tuple[int, _Counts], Communicator] = {}
        self._snapshot = b""
        self._counts: list[_Counts] = []
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)

    def close(self) -> None:
        os.close(self._descriptor)

    def is_deleted(self) -> bool:
        return os.fstat(self._descriptor).st_nlink == 0

    def _bytes(self, start: int, length: int) -> bytes:
        return os.pread(self._descriptor, length, start).ljust(length, b"\0")

    def refresh(self) -> bool:
        """Read the counts, or return False if the record is not ready yet."""
        magic, pid, namespace, used, status = _HEAD.unpack(self._bytes(0, _HEAD.size))
        if magic not in (0, _MAGIC):
            raise DamagedRecord("NCCL's plugin is from another version of stallwatch")
        self.pid, self.namespace = _count(pid), namespace
        self.status = (status - 1) % 256 if status else None
        snapshot = self._bytes(_HEAD.size, min(used, _COMMUNICATORS) * _COMMUNICATOR.size)
        if snapshot != self._snapshot:
            self._snapshot = snapshot
            self._counts = list(map(_Counts._make, _COMMUNICATOR.iter_unpack(snapshot)))
        return bool(magic)

    def operations(self) -> int:
        return _count(sum(each.enqueued for each in self._counts))

    def activity(self) -> int:
        """Grows whenever an operation is enqueued, starts, moves data or finishes."""
        return sum(
            c.enqueued + c.kernels_started + c.steps + c.kernels_finished for c in self._counts
        )

    def _known(self) -> list[tuple[int, _Counts]]:
        return [(at, c) for at, c in enumerate(self._counts) if c.rank < c.size <= MAX_RANKS]

    def place(self) -> tuple[int, int] | None:
        """Number the process by its largest communicator, of which it may hold several ranks."""
        known = [each for _, each in self._known()]
        largest = max(known, key=lambda c: c.size, default=None)
        if largest is None:
            return None
        own = [each.rank for each in known if each.id == largest.id]
        return min(own) // len(own), -(-largest.size // len(own))

    def communicators(self) -> tuple[Communicator, ...]:
        read = self._communicators
        self._communicators = {key: read.get(key) or self._read(*key) for key in self._known()}
        found = sorted(self._communicators.values(), key=lambda each: not each.pending)
        return tuple(found[:MAX_COMMUNICATORS])

    def _read(self, at: int, counts: _Counts) -> Communicator:
        tables = self._bytes(_TABLES_AT + at * _TABLES_BYTES, _TABLES_BYTES)
        entries = sorted(_Entry(*row) for row in _ENTRY.iter_unpack(tables[:_PEERS_AT]) if row[0])
        unfinished = [each for each in entries if each.is_unfinished(counts.running_launch)]
        launch = unfinished[0].launch if unfinished else counts.launches
        pending = [each for each in unfinished if each.launch == launch]
        # The kernel that runs is then one for which the table had no room.
        is_hidden = counts.kernels_started > counts.kernels_finished
        is_hidden &= not any(each.started for each in pending)
        if is_hidden or counts.state != _OPEN:
            pending = []
        made = (each.operation() for each in reversed(entries) if each.launch <= launch)
        collectives = (each for each in made if not each.is_message)
        return Communicator(
            id=f"{counts.id:x}",
            size=counts.size,
            rank=counts.rank,
            collectives=_count(counts.collectives),
            is_hidden=is_hidden and counts.state == _OPEN,
            pending=tuple(each.operation() for each in pending[:_PENDING]),
            recent=tuple(each for _, each in zip(range(_RECENT), collectives, strict=False)),
            peers=tuple(
                Peer(key - 1, *map(_count, words))
                for key, *words in _PEER.iter_unpack(tables[_PEERS_AT:])
                if 0 < key <= counts.size
            ),
        )
