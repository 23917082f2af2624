"""Groups jobs that fall silent together, as when a switch fails, into one page per receiver."""

from dataclasses import dataclass
from datetime import timedelta

from stallwatch_server.incidents.record import IncidentRecord

TOGETHER_S = 60.0


@dataclass(slots=True)
class _Outage:
    first: IncidentRecord
    ended_at: float | None = None

    def holds(self, now: float) -> bool:
        """Whether it still covers other jobs: they come back one by one, and must not page."""
        if not self.first.is_open and self.ended_at is None:
            self.ended_at = now
        return self.ended_at is None or now - self.ended_at < TOGETHER_S


class Outages:
    def __init__(self) -> None:
        self._told: dict[tuple[str, str | None], list[_Outage]] = {}

    def note_paged(self, receiver: str, user: str | None, record: IncidentRecord) -> None:
        """Remember a page. ``user`` is given where each user's pages go to another person."""
        self._told.setdefault((receiver, user), []).append(_Outage(record))

    def is_covered(
        self, receiver: str, user: str | None, record: IncidentRecord, now: float
    ) -> bool:
        outages = [each for each in self._told.get((receiver, user), ()) if each.holds(now)]
        self._told[receiver, user] = outages
        began = record.incident.opened_at
        return any(
            abs(each.first.incident.opened_at - began) < timedelta(seconds=TOGETHER_S)
            # A page that was resolved before this began says nothing of it.
            and (each.first.incident.resolved_at or began) >= began
            for each in outages
        )
