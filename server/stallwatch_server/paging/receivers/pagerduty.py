"""PagerDuty, through its Events API v2."""

import asyncio

from pydantic import SecretStr

from stallwatch_server.config.settings import Url
from stallwatch_server.document.headlines import facts, headline
from stallwatch_server.paging.message import PageMessage, evidence_text, explanation, shorten
from stallwatch_server.paging.receivers._http import HttpReceiver
from stallwatch_server.text.words import name_hosts, name_ranks

_ACTIONS = {"acknowledged": "acknowledge", "resolved": "resolve"}


def _payload(message: PageMessage) -> dict[str, object]:
    job, incident = message.job, message.incident
    suspects = f", {name_ranks(incident.ranks)}" if incident.ranks else ""
    return {
        "summary": shorten(headline(job, incident) + suspects, 1024),
        "source": shorten(name_hosts(incident.hosts, 3) or job.id, 255),
        "severity": "critical" if incident.severity == "page" else "info",
        "timestamp": incident.opened_at.isoformat(),
        "component": job.id,
        "class": incident.kind,
        "custom_details": {
            "Evidence": shorten(evidence_text(message), 16000),
            "Diagnosis": shorten(explanation(message), 16000),
            "Command": incident.command,
            **dict(facts(job, incident)),
        },
    }


class PagerDutyReceiver(HttpReceiver):
    routing_key: SecretStr
    url: Url = "https://events.pagerduty.com/v2/enqueue"

    events = ("firing", "updated", "acknowledged", "resolved")
    gap_s = 0.5

    async def send(self, message: PageMessage) -> None:
        # PagerDuty adds a trigger to the open alert of its key, and wakes nobody for that.
        key = f"stallwatch-{message.incident.id}"
        keys = {"page": key, "notice": f"{key}-notice"}
        own = keys.pop(message.incident.severity)
        event: dict[str, object] = {"event_action": _ACTIONS.get(message.event, "trigger")}
        if message.event not in _ACTIONS:
            event["payload"] = _payload(message)
            if url := message.incident.url:
                event["links"] = [{"href": url, "text": "Open in stallwatch"}]
        await self._enqueue(own, event)
        if message.event == "resolved" and "notice" in self.severities:
            await asyncio.sleep(self.gap_s)
            await self._enqueue(keys.popitem()[1], event)

    async def _enqueue(self, key: str, event: dict[str, object]) -> None:
        routing_key = self.routing_key.get_secret_value()
        await self.post(self.url, {"routing_key": routing_key, "dedup_key": key, **event})


RECEIVER = PagerDutyReceiver
