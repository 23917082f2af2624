"""A message as plain text."""

from stallwatch_server.document.headlines import evidence_rows, facts
from stallwatch_server.paging.receiver import Message
from stallwatch_server.text.words import printable

_EVIDENCE_SHOWN = 20


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def evidence_text(message: Message) -> str:
    rows = evidence_rows(message.incident)
    lines = ["  ".join(filter(None, row)) for row in rows[:_EVIDENCE_SHOWN]]
    if len(rows) > _EVIDENCE_SHOWN:
        lines.append(f"and {len(rows) - _EVIDENCE_SHOWN} more")
    return "\n".join(lines)


def explanation(message: Message) -> str:
    lines = [printable(message.incident.summary)]
    if advice := message.incident.advice:
        lines.append(f"Fix: {printable(advice)}")
    return "\n".join(lines)


def full_text(message: Message) -> str:
    incident = message.incident
    pointers = [("Command", incident.command), ("Link", incident.url)]
    details = [f"{k}: {v}" for k, v in facts(message.job, incident) + pointers if v]
    parts = [evidence_text(message), explanation(message), "\n".join(details)]
    return "\n\n".join(filter(None, parts))
