"""Stores each message, then delivers it. Every receiver has a queue, so none delays another."""

import asyncio
import contextlib
import itertools
import logging
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from stallwatch_server.document.model import Delivery
from stallwatch_server.paging.message import PageMessage
from stallwatch_server.paging.receivers import DeliveryError, Receiver
from stallwatch_server.store.base import Store

_log = logging.getLogger(__name__)

_LONGEST_BACKOFF_S = 60.0
_LONGEST_RETRY_AFTER_S = 3600.0
_GIVE_UP_S, _GIVE_UP_ATTEMPTS = 86400.0, 24
"""Both, since a day may also pass while the server is frozen."""
_QUEUE_LENGTH = 10_000
_RESOLVED_REPEAT_S = 300.0


@dataclass(slots=True, eq=False)
class _Queued:
    message: PageMessage
    queued_at: float
    due: float = 0.0
    attempts: int = 0
    error: str | None = None
    refusals: int = 0
    """The attempts that failed in a way that only a few more can mend."""

    def is_hopeless(self, error: DeliveryError, now: float) -> bool:
        if error.tries is not None and self.refusals >= error.tries:
            return True
        return now - self.queued_at > _GIVE_UP_S and self.attempts >= _GIVE_UP_ATTEMPTS


@dataclass(slots=True)
class ReceiverQueue:
    receiver: Receiver
    waiting: dict[str, list[_Queued]] = field(default_factory=dict)
    """By incident, since the messages about one keep their order."""
    repeats: dict[str, _Queued] = field(default_factory=dict)
    """By incident, for a receiver that must be told again and again."""
    sending: set[str] = field(default_factory=set)
    """The jobs of the messages that are on their way."""
    has_failed: bool = False
    """At its latest attempt."""
    paused_until: float = 0.0
    stored_until: float = 0.0
    """What was queued before this has had its chance to reach the database."""
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    outcomes: Counter[str] = field(default_factory=Counter)

    def entries(self) -> list[_Queued]:
        return list(itertools.chain.from_iterable(self.waiting.values()))

    def next_entry(self) -> tuple[_Queued | None, float]:
        """Find the first that is due, news before repeats, or else the soonest; and its time."""
        heads = (entries[0] for entries in self.waiting.values())
        repeats = (entry for key, entry in self.repeats.items() if key not in self.waiting)
        soonest, due, now = None, math.inf, time.monotonic()
        for entry in itertools.chain(heads, repeats):
            if entry.due < due and entry.message.job.id not in self.sending:
                soonest, due = entry, entry.due
                if due <= now:
                    break
        return soonest, max(due, self.paused_until)


class Outbox:
    def __init__(
        self,
        receivers: dict[str, Receiver],
        store: Store,
        on_outcome: Callable[[PageMessage, Delivery], None],
    ) -> None:
        self.queues = {name: ReceiverQueue(receiver) for name, receiver in receivers.items()}
        self._store = store
        self._on_outcome = on_outcome
        self._position = 0

    def add(self, message: PageMessage) -> None:
        queue, key = self.queues.get(message.receiver), message.incident.id
        if queue is None:
            self._settle(message, "the receiver is no longer configured")
        elif key not in queue.waiting and len(queue.waiting) >= _QUEUE_LENGTH:
            queue.outcomes["failed"] += 1
            self._settle(message, f"{_QUEUE_LENGTH} incidents were already waiting")
        elif all(entry.message.id != message.id for entry in queue.waiting.get(key, ())):
            _log.debug("%s: %s is queued for %s", message.job.id, message.id, message.receiver)
            self._position = max(self._position + 1, time.time_ns() // 1000)
            row = {"job_id": message.job.id, "position": self._position}
            self._store.put("outbox", _key(message), row | {"body": message.model_dump_json()})
            queue.waiting.setdefault(key, []).append(_Queued(message, time.monotonic()))
            queue.wake.set()

    def keep_repeating(self, message: PageMessage, first_in_s: float = 0.0) -> None:
        """Send it again and again, if its receiver needs that."""
        queue, now = self.queues[message.receiver], time.monotonic()
        if queue.receiver.repeat_s:
            queue.repeats[message.incident.id] = _Queued(message, now, now + first_in_s)
            queue.wake.set()

    def withdraw(self, incident_ids: Iterable[str]) -> None:
        """Drop the messages of incidents that another server has taken over."""
        for queue, key in itertools.product(self.queues.values(), incident_ids):
            queue.waiting.pop(key, None)
            queue.repeats.pop(key, None)

    def holds(self, incident_ids: Iterable[str]) -> bool:
        return any(key in queue.waiting for key in incident_ids for queue in self.queues.values())

    def waiting(self) -> list[PageMessage]:
        return [entry.message for queue in self.queues.values() for entry in queue.entries()]

    def is_failing(self) -> bool:
        return any(
            queue.has_failed or any(entry.error for entry in queue.entries())
            for queue in self.queues.values()
        )

    async def run(self) -> None:
        senders = [queue for queue in self.queues.values() for _ in range(queue.receiver.at_once)]
        await asyncio.gather(*map(self._serve, senders))

    async def drain(self, timeout: float) -> None:
        """Give what is waiting its last chances. A receiver's own ``Retry-After`` still holds."""
        deadline = time.monotonic() + timeout
        for queue in self.queues.values():
            queue.repeats.clear()
            for entry in queue.entries():
                entry.due = 0.0
            queue.wake.set()
        while time.monotonic() < deadline and any(
            queue.waiting and (queue.sending or queue.next_entry()[1] < deadline)
            for queue in self.queues.values()
        ):
            await asyncio.sleep(0.02)

    async def try_each(self, timeout: float) -> None:
        """Wait until each message has been delivered, or is behind one that has failed."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and any(
            not entries[0].attempts and queue.paused_until < deadline
            for queue in self.queues.values()
            for entries in queue.waiting.values()
        ):
            await asyncio.sleep(0.02)

    async def _serve(self, queue: ReceiverQueue) -> None:
        while True:
            queue.wake.clear()
            entry, due = queue.next_entry()
            if entry and due <= time.monotonic():
                queue.sending.add(entry.message.job.id)
                await self._deliver(queue, entry)
                queue.sending.remove(entry.message.job.id)
                queue.wake.set()
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(due - time.monotonic(), _LONGEST_BACKOFF_S)):
                    await queue.wake.wait()

    async def _deliver(self, queue: ReceiverQueue, entry: _Queued) -> None:
        message, key, receiver = entry.message, entry.message.incident.id, queue.receiver
        entries = queue.waiting.get(key)
        if entries and entry.queued_at >= queue.stored_until:
            # Or a crash could leave a page that the restarted server knows nothing of.
            began = time.monotonic()
            await self._store.flushed(0.5)
            queue.stored_until = max(queue.stored_until, began)
        error = await receiver.attempt(message)
        now = time.monotonic()
        entry.attempts += 1
        entry.refusals += error is not None and error.tries is not None
        queue.has_failed = error is not None
        pause_s = min(error.retry_after_s if error else 0.0, _LONGEST_RETRY_AFTER_S)
        queue.paused_until = max(queue.paused_until, now + max(pause_s, receiver.gap_s))
        if entries is None:
            entry.due = now + receiver.repeat_s
            if message.event == "resolved" and now - entry.queued_at > _RESOLVED_REPEAT_S:
                queue.repeats.pop(key, None)
        elif queue.waiting.get(key) is not entries:
            return  # It was withdrawn meanwhile.
        elif error is None or entry.is_hopeless(error, now):
            del entries[0]
            if not entries:
                del queue.waiting[key]
            queue.outcomes["failed" if error else "delivered"] += 1
            self._settle(message, str(error) if error else None)
            self.keep_repeating(message, receiver.repeat_s)
        else:
            queue.waiting[key] = queue.waiting.pop(key)  # The others get their turn first.
            queue.outcomes["retried"] += 1
            backoff_s = min(0.5 * 2 ** min(entry.attempts - 1, 16), _LONGEST_BACKOFF_S)
            entry.due = now + backoff_s * random.uniform(0.75, 1.0)
            if str(error) != entry.error:
                entry.error = str(error)
                _log.warning("%s to %s will be retried: %s", message.id, message.receiver, error)
                self._on_outcome(message, message.delivery("pending", entry.error))

    def _settle(self, message: PageMessage, error: str | None) -> None:
        self._store.put("outbox", _key(message), None)
        if error:
            _log.error("%s to %s was given up: %s", message.id, message.receiver, error)
        else:
            _log.debug("%s: %s was delivered to %s", message.job.id, message.id, message.receiver)
        self._on_outcome(message, message.delivery("failed" if error else "delivered", error))


def _key(message: PageMessage) -> str:
    return f"{message.receiver}/{message.id}"
