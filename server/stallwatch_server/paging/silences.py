"""The silences that are in force. An incident that outlasts its silence pages then."""

import time

from stallwatch_server.config.clock import utc_now
from stallwatch_server.document.listings import Silence
from stallwatch_server.store.base import Store


class Silences:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._by_id: dict[str, tuple[Silence, float]] = {}
        """With its end on the monotonic clock, or setting the other back would prolong it."""
        self.edits = 0

    def load(self, stored: list[Silence], replace: bool = False) -> None:
        loaded = {each.id: self._by_id.get(each.id) or _with_end(each) for each in stored}
        self._by_id = loaded if replace else loaded | self._by_id

    def add(self, silence: Silence) -> None:
        self.edits += 1
        self._by_id[silence.id] = _with_end(silence)
        self._store.put("silences", silence.id, {"body": silence.model_dump_json()})

    def remove(self, silence: Silence) -> None:
        self.edits += 1
        del self._by_id[silence.id]
        self._store.put("silences", silence.id, None)

    def current(self) -> list[Silence]:
        at, now = utc_now(), time.monotonic()
        for silence, ends_at in list(self._by_id.values()):
            if silence.until <= at or ends_at <= now:
                self.remove(silence)
        return [silence for silence, _ in self._by_id.values()]


def _with_end(silence: Silence) -> tuple[Silence, float]:
    return silence, time.monotonic() + (silence.until - utc_now()).total_seconds()
