"""Counts what happens in one pause."""

from stallwatch_agent.wire.pause import EventKind, Events


class EventCounter:
    def __init__(self) -> None:
        self._events: dict[tuple[EventKind, bool], Events] = {}

    def add(self, kind: EventKind, quiet_s: float, by_helper: bool = False) -> None:
        before, at_s = self._events.get((kind, by_helper)), round(quiet_s, 1)
        self._events[kind, by_helper] = Events(
            kind=kind,
            count=before.count + 1 if before else 1,
            first_s=before.first_s if before else at_s,
            last_s=at_s,
            by_helper=by_helper,
        )

    def totals(self) -> tuple[Events, ...]:
        return tuple(self._events.values())
