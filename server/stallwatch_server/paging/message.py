"""A message to a receiver, and its plain text."""

from datetime import datetime
from typing import Literal

from stallwatch_server.config.clock import utc_now
from stallwatch_server.document.headlines import evidence_rows, facts
from stallwatch_server.document.model import Delivery, Event, Incident, JobSummary, Model
from stallwatch_server.text.words import printable

_EVIDENCE_SHOWN = 20


class PageMessage(Model):
    """One event for one receiver. A stored format."""

    id: str
    """The same on every attempt, and after a restart."""
    receiver: str
    event: Event
    job: JobSummary
    incident: Incident
    created_at: datetime

    @classmethod
    def of(
        cls, name: str, event: Event, suffix: str, job: JobSummary, about: Incident
    ) -> "PageMessage":
        return cls(
            id=f"{about.id}-{suffix}",
            receiver=name,
            event=event,
            job=job.model_copy(),
            incident=about.model_copy(update={"deliveries": []}),
            created_at=utc_now(),
        )

    def delivery(
        self, state: Literal["pending", "delivered", "failed", "shadow"], error: str | None = None
    ) -> Delivery:
        return Delivery(receiver=self.receiver, event=self.event, state=state, error=error)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def evidence_text(message: PageMessage) -> str:
    rows = evidence_rows(message.incident)
    lines = ["  ".join(filter(None, row)) for row in rows[:_EVIDENCE_SHOWN]]
    if len(rows) > _EVIDENCE_SHOWN:
        lines.append(f"and {len(rows) - _EVIDENCE_SHOWN} more")
    return "\n".join(lines)


def explanation(message: PageMessage) -> str:
    lines = [printable(message.incident.summary)]
    if advice := message.incident.advice:
        lines.append(f"Fix: {printable(advice)}")
    return "\n".join(lines)


def full_text(message: PageMessage) -> str:
    incident = message.incident
    pointers = [("Command", incident.command), ("Link", incident.url)]
    details = [f"{k}: {v}" for k, v in facts(message.job, incident) + pointers if v]
    parts = [evidence_text(message), explanation(message), "\n".join(details)]
    return "\n\n".join(filter(None, parts))
