"""PagerDuty, through its Events API v2."""

import asyncio

from stallwatch_server.config.settings import PagerDutySettings
from stallwatch_server.document.headlines import Json, facts, headline, name_hosts
from stallwatch_server.paging.posting import HttpReceiver, encode
from stallwatch_server.paging.receiver import Message
from stallwatch_server.paging.wording import evidence_text, explanation, shorten
from stallwatch_server.text.words import name_ranks

_ACTIONS = {"acknowledged": "acknowledge", "resolved": "resolve"}


def _payload(message: Message) -> Json:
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


class PagerDuty(HttpReceiver):
    events = ("firing", "updated", "acknowledged", "resolved")
    gap_s = 0.5

    def __init__(self, settings: PagerDutySettings) -> None:
        super().__init__(settings.ca_file)
        self._settings = settings

    async def send(self, message: Message) -> None:
        # PagerDuty adds a trigger to the open alert of its key, and wakes nobody for that.
        key = f"stallwatch-{message.incident.id}"
        keys = {"page": key, "notice": f"{key}-notice"}
        own = keys.pop(message.incident.severity)
        event: Json = {"event_action": _ACTIONS.get(message.event, "trigger"), "dedup_key": own}
        if message.event not in _ACTIONS:
            event["payload"] = _payload(message)
            if url := message.incident.url:
                event["links"] = [{"href": url, "text": "Open in stallwatch"}]
        await self._enqueue(event)
        if message.event == "resolved" and "notice" in self._settings.severities:
            (other,) = keys.values()
            await asyncio.sleep(self.gap_s)
            await self._enqueue({"event_action": "resolve", "dedup_key": other})

    async def _enqueue(self, event: Json) -> None:
        routing_key = self._settings.routing_key.get_secret_value()
        await self.post(self._settings.url, encode({"routing_key": routing_key, **event}))
