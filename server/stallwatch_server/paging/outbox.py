"""Stores each message, then delivers it. Every receiver has a lane, so none delays another."""

import asyncio
import contextlib
import itertools
import logging
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from stallwatch_server.document.model import Delivery
from stallwatch_server.paging.receiver import DeliveryError, Message, Receiver, attempt
from stallwatch_server.store.journal import Journal

_log = logging.getLogger(__name__)

_LONGEST_BACKOFF_S = 60.0
_LONGEST_RETRY_AFTER_S = 3600.0
_GIVE_UP_S, _GIVE_UP_ATTEMPTS = 86400.0, 24
"""Both, since a day may also pass while the server is frozen."""
_LANE_LENGTH = 10_000
_RESOLVED_REPEAT_S = 300.0


@dataclass(slots=True, eq=False)
class _Entry:
    message: Message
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
class Lane:
    receiver: Receiver
    queues: dict[str, list[_Entry]] = field(default_factory=dict)
    """By incident, since the messages about one keep their order."""
    standing: dict[str, _Entry] = field(default_factory=dict)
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

    def entries(self) -> Iterator[_Entry]:
        return itertools.chain.from_iterable(self.queues.values())

    def next_entry(self) -> _Entry | None:
        """The first that is due, news before repeats; or else the one that is due soonest."""
        heads = (queue[0] for queue in self.queues.values())
        repeats = (entry for key, entry in self.standing.items() if key not in self.queues)
        soonest, now = None, time.monotonic()
        for entry in itertools.chain(heads, repeats):
            if entry.message.job.id in self.sending:
                continue
            if entry.due <= now:
                return entry
            if soonest is None or entry.due < soonest.due:
                soonest = entry
        return soonest

    def next_due(self) -> float:
        entry = self.next_entry()
        return max(entry.due, self.paused_until) if entry else math.inf


class Outbox:
    def __init__(
        self,
        receivers: dict[str, Receiver],
        journal: Journal,
        on_outcome: Callable[[Message, Delivery], None],
    ) -> None:
        self.lanes = {name: Lane(receiver) for name, receiver in receivers.items()}
        self._journal = journal
        self._on_outcome = on_outcome
        self._position = 0

    def add(self, message: Message) -> None:
        lane = self.lanes.get(message.receiver)
        if lane is None:
            self._settle(message, "the receiver is no longer configured")
            return
        key = message.incident.id
        if any(entry.message.id == message.id for entry in lane.queues.get(key, ())):
            return
        if key not in lane.queues and len(lane.queues) >= _LANE_LENGTH:
            lane.outcomes["failed"] += 1
            self._settle(message, f"{_LANE_LENGTH} incidents were already waiting")
            return
        self._position = max(self._position + 1, time.time_ns() // 1000)
        row = {
            "job_id": message.job.id,
            "position": self._position,
            "body": message.model_dump_json(),
        }
        self._journal.put("outbox", _key(message), row)
        lane.queues.setdefault(key, []).append(_Entry(message, time.monotonic()))
        lane.wake.set()

    def keep_repeating(self, message: Message, first_in: float = 0.0) -> None:
        lane = self.lanes[message.receiver]
        now = time.monotonic()
        lane.standing[message.incident.id] = _Entry(message, now, now + first_in)
        lane.wake.set()

    def withdraw(self, incident_ids: Iterable[str]) -> None:
        """Another server has these now, and their stored messages with them."""
        for lane, key in itertools.product(self.lanes.values(), incident_ids):
            lane.queues.pop(key, None)
            lane.standing.pop(key, None)

    def holds(self, incident_ids: Iterable[str]) -> bool:
        return any(key in lane.queues for key in incident_ids for lane in self.lanes.values())

    async def run(self) -> None:
        lanes = [lane for lane in self.lanes.values() for _ in range(lane.receiver.at_once)]
        try:
            await asyncio.gather(*map(self._serve, lanes))
        finally:
            for lane in self.lanes.values():
                await lane.receiver.close()

    async def drain(self, timeout: float) -> None:
        """Give what is waiting its last chances. A receiver's own ``Retry-After`` still holds."""
        deadline = time.monotonic() + timeout
        for lane in self.lanes.values():
            lane.standing.clear()
            for entry in lane.entries():
                entry.due = 0.0
            lane.wake.set()
        while time.monotonic() < deadline and any(
            lane.queues and (lane.sending or lane.next_due() < deadline)
            for lane in self.lanes.values()
        ):
            await asyncio.sleep(0.02)

    async def try_each(self, timeout: float) -> None:
        """Wait until each message has been delivered, or is behind one that has failed."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and any(
            not queue[0].attempts and lane.paused_until < deadline
            for lane in self.lanes.values()
            for queue in lane.queues.values()
        ):
            await asyncio.sleep(0.02)

    def is_failing(self) -> bool:
        has_failed = any(lane.has_failed for lane in self.lanes.values())
        return has_failed or any(error for _, error in self.waiting())

    def waiting(self) -> list[tuple[Message, str | None]]:
        """Each with the error of its last attempt."""
        return [(e.message, e.error) for lane in self.lanes.values() for e in lane.entries()]

    async def _serve(self, lane: Lane) -> None:
        while True:
            lane.wake.clear()
            delay = lane.next_due() - time.monotonic()
            if delay <= 0 and (entry := lane.next_entry()):
                lane.sending.add(job_id := entry.message.job.id)
                await self._deliver(lane, entry)
                lane.sending.remove(job_id)
                lane.wake.set()
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(delay, _LONGEST_BACKOFF_S)):
                    await lane.wake.wait()

    async def _deliver(self, lane: Lane, entry: _Entry) -> None:
        message, key = entry.message, entry.message.incident.id
        queue = lane.queues.get(key)
        if queue and entry.queued_at >= lane.stored_until:
            # Or a crash could leave a page that the restarted server knows nothing of.
            began = time.monotonic()
            await self._journal.flushed(0.5)
            lane.stored_until = max(lane.stored_until, began)
        error = await attempt(lane.receiver, message)
        now = time.monotonic()
        entry.attempts += 1
        entry.refusals += error is not None and error.tries is not None
        lane.has_failed = error is not None
        pause = min((error and error.retry_after) or 0.0, _LONGEST_RETRY_AFTER_S)
        lane.paused_until = max(lane.paused_until, now + max(pause, lane.receiver.gap_s))
        if queue is None:
            entry.due = now + (lane.receiver.repeat_s or 0)
            if message.event == "resolved" and now - entry.queued_at > _RESOLVED_REPEAT_S:
                lane.standing.pop(key, None)
        elif lane.queues.get(key) is not queue:
            return  # It was withdrawn meanwhile.
        elif error is None or entry.is_hopeless(error, now):
            del queue[0]
            if not queue:
                del lane.queues[key]
            lane.outcomes["failed" if error else "delivered"] += 1
            self._settle(message, str(error) if error else None)
            if lane.receiver.repeat_s:
                self.keep_repeating(message, lane.receiver.repeat_s)
        else:
            lane.queues[key] = lane.queues.pop(key)  # The others get their turn first.
            lane.outcomes["retried"] += 1
            backoff = min(0.5 * 2 ** min(entry.attempts - 1, 16), _LONGEST_BACKOFF_S)
            entry.due = now + backoff * random.uniform(0.75, 1.0)
            if str(error) != entry.error:
                entry.error = str(error)
                _log.warning("%s to %s will be retried: %s", message.id, message.receiver, error)
                outcome = Delivery(
                    receiver=message.receiver,
                    event=message.event,
                    state="pending",
                    error=str(error),
                )
                self._on_outcome(message, outcome)

    def _settle(self, message: Message, error: str | None) -> None:
        self._journal.put("outbox", _key(message), None)
        outcome = Delivery(receiver=message.receiver, event=message.event, state="delivered")
        if error:
            _log.error("%s to %s was given up: %s", message.id, message.receiver, error)
            outcome.state, outcome.error = "failed", error
        self._on_outcome(message, outcome)


def _key(message: Message) -> str:
    return f"{message.receiver}/{message.id}"
