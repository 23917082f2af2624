"""Tracks completion in backends such as NCCL, whose calls return once the work is queued.

The host blocks later, in whatever next reads from the device, and no hook can see that. So a
thread asks PyTorch's flight recorder what has completed. That reads counters which PyTorch's own
watchdog keeps: it never touches the device.
"""

from __future__ import annotations

import _thread
import atexit
import collections
import json
import sys
import time

from stallwatch import _layout as layout
from stallwatch._groups import Call, Group
from stallwatch._guard import Hook, blind
from stallwatch._record import record
from stallwatch._types import TYPE_CHECKING, Any, Callable, Mapping

if TYPE_CHECKING:
    Batch = list[tuple[Call, int]]
    Counts = tuple[int, int]
    """The numbers of the operations that were last enqueued and last completed."""

HOOK = Hook("completion on the device", "communication")

_POLL_S = 0.5
_MOST_BATCHES = 4096
_is_coalescing = False
_batch_number = 0


def coalesce(is_open: bool) -> None:
    """Open or close a batch of operations, which the flight recorder counts as one."""
    global _is_coalescing, _batch_number
    _is_coalescing = is_open
    _batch_number += 1


class Queue:
    """One backend's operations that have not been seen to complete, oldest first."""

    def __init__(self, room: int = _MOST_BATCHES) -> None:
        self._room = room
        """Operations beyond this many count as complete at once."""
        self._batches: collections.deque[Batch] = collections.deque()
        self._open_batch = -1
        self._oldest: Batch | None = None

    def __len__(self) -> int:
        return len(self._batches)

    def add(self, call: Call, target: int) -> None:
        if _is_coalescing and self._open_batch == _batch_number and self._batches:
            self._batches[-1].append((call, target))
        elif len(self._batches) < self._room:
            self._open_batch = _batch_number
            self._batches.append([(call, target)])
        else:
            call.complete()

    def settle(self, known: int, counts: Counts | None) -> Batch:
        """Complete what is done of the ``known`` batches that were there before ``counts``.

        Returns the oldest of the rest if it was the oldest the last time too.
        """
        enqueued, completed = counts or (0, 0)
        # Messages are numbered apart from collectives, so the difference may be anything.
        behind = 0 if enqueued == completed else max(enqueued - max(completed, 0), 1)
        for _ in range(known - behind):
            for call, _ in self._batches.popleft():
                call.complete()
        before, self._oldest = self._oldest, self._batches[0] if behind and known else None
        return before if before and before is self._oldest else []


def read_counts(dump: bytes | str) -> dict[str, Counts]:
    """Parse a dump of the flight recorder into counts, by each backend's id in this process."""
    return {
        uid: (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
        for uid, status in json.loads(dump).get("pg_status", {}).items()
    }


class Watch:
    """Shows the main thread as waiting for whatever the device is stuck on."""

    def __init__(self, dump: Callable[[], bytes | str]) -> None:
        self.queues: dict[str, Queue] = {}
        self._dump = dump
        self._shown = 0

    def poll(self) -> None:
        known = {uid: (queue, len(queue)) for uid, queue in list(self.queues.items())}
        counts: Mapping[str, Counts] = {}
        if any(length for _, length in known.values()):
            counts = read_counts(self._dump())
        targets: list[int] = []
        for uid, (queue, length) in known.items():
            if length and uid not in counts:
                blind("completion on the device: PyTorch's flight recorder is switched off")
            targets += [target for _, target in queue.settle(length, counts.get(uid))]
        self._show(targets[: 1 + layout.MORE_TARGETS])

    def _show(self, targets: list[int]) -> None:
        words, slot = record.words, layout.SLOTS
        if not (targets or self._shown) or words[slot] not in (0, self._shown):
            return  # A wait that the thread itself has declared says more.
        for offset, target in enumerate(targets[1:], slot + layout.SLOT_TARGETS):
            words[offset] = target
        words[slot + layout.SLOT_MORE] = max(len(targets) - 1, 0)
        words[slot] = self._shown = targets[0] if targets else 0


_watch: Watch | None = None
_queues: dict[Group, Queue] = {}


def _keep_polling(watch: Watch) -> None:
    while HOOK.on and watch is _watch:
        HOOK.attempt(watch.poll)
        time.sleep(_POLL_S)


def queue_for(group: Group, backend: Any) -> Queue:
    global _watch
    if group in _queues:
        return _queues[group]
    native = sys.modules["torch"]._C._distributed_c10d
    dump = getattr(native, f"_dump_{backend.name()}_trace_json", None)
    if dump is None or not hasattr(backend, "uid"):
        blind(f"completion on the device: the backend {backend.name()} does not report it")
        return _queues.setdefault(group, Queue(room=0))
    if _watch is None:
        _watch = Watch(lambda: dump(includeCollectives=False, onlyActive=False))
        # Unknown to the threading module, so the job neither lists it nor waits for it.
        _thread.start_new_thread(_keep_polling, (_watch,))
    _queues[group] = _watch.queues[str(backend.uid)] = Queue()
    return _queues[group]


def drop(group: Group) -> None:
    """Forget the queue of a process group that was destroyed."""
    queue = _queues.pop(group, None)
    if _watch is not None:
        _watch.queues = {uid: each for uid, each in _watch.queues.items() if each is not queue}


def forget() -> None:
    global _watch
    _watch = None
    _queues.clear()


atexit.register(forget)
