"""An incident as the server stores it, with what its receivers were told."""

import zlib
from array import array

from pydantic import Field

from stallwatch_server.diagnosis.model import Severity
from stallwatch_server.document.model import Delivery, Incident, Model

HISTORY = 50
"""How many resolved pages, and how many resolved notices, a job's document lists."""


class Notified(Model):
    """What one receiver knows of an incident."""

    severity: Severity
    gist: str
    updates: int = 0
    acknowledged: bool = False
    resolved: bool = False
    shadow: bool = False
    at: float = Field(default=float("-inf"), exclude=True)


class IncidentRecord(Model):
    """An incident with what is needed to carry it on after a restart. A stored format."""

    incident: Incident
    topics: list[str] = Field(default=[])
    origin: str = ""
    """The id of the first incident that had this evidence."""
    occurrence: int = 0
    track: int = 0
    """Of the world that it is about."""
    counted_rank_hours: float = 0.0
    """Of the ranks' waits since they started, what this and other incidents have counted."""
    told: dict[str, Notified] = Field(default={})

    @property
    def is_open(self) -> bool:
        return self.incident.resolved_at is None

    @property
    def is_page(self) -> bool:
        return self.incident.severity == "page"

    def note_delivery(self, delivery: Delivery) -> None:
        """Keep the latest state of each event for each receiver."""
        key, known = (delivery.receiver, delivery.event), self.incident.deliveries
        self.incident.deliveries = [*(d for d in known if (d.receiver, d.event) != key), delivery]


def gist(incident: Incident) -> str:
    """Sum up a diagnosis in a text that stays the same while only its figures tick."""
    suspects = set(incident.ranks)
    located = any(line.where and suspects.intersection(line.ranks) for line in incident.evidence)
    ranks = f"{len(suspects)}:{zlib.crc32(array('q', sorted(suspects)))}"
    return f"{incident.kind} {incident.certainty} {ranks} {located}"
