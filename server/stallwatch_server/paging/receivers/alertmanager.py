"""Prometheus Alertmanager, through its API v2."""

import asyncio
import logging
import math
from datetime import datetime, timedelta
from typing import Annotated

from pydantic import Field

from stallwatch_server.config.log import is_news
from stallwatch_server.config.settings import OneOrMore, SecretUrl
from stallwatch_server.document.headlines import headline
from stallwatch_server.paging.message import PageMessage, full_text, shorten
from stallwatch_server.paging.receivers import DeliveryError
from stallwatch_server.paging.receivers._http import HttpReceiver
from stallwatch_server.text.words import format_ranges, name_hosts, printable

_log = logging.getLogger(__name__)
_PATH = "/api/v2/alerts"
_VALID_FOR = timedelta(minutes=30)
"""Long enough that an outage of this server does not resolve an alert and fire it anew."""


def _alert(message: PageMessage, severity: str, ends: datetime) -> dict[str, object]:
    job, incident = message.job, message.incident
    owner = {"user": job.user, "partition": job.partition, "account": job.account}
    # Labels are the alert's identity, so what a better diagnosis changes is an annotation.
    labels = {
        "alertname": "StallwatchIncident",
        "incident": incident.id,
        "training_job": job.id,
        "severity": severity,
        **{name: printable(value) for name, value in owner.items() if value},
    }
    starts = min(incident.opened_at, ends)
    return {
        "labels": labels,
        "annotations": {
            "summary": headline(job, incident),
            "description": shorten(full_text(message), 8000),
            "kind": incident.kind,
            "certainty": incident.certainty,
            "fault_in": incident.fault_in,
            "ranks": format_ranges(incident.ranks),
            "hosts": name_hosts(incident.hosts),
        },
        "startsAt": starts.isoformat(),
        "endsAt": ends.isoformat(),
        "generatorURL": incident.url or "",
    }


class AlertmanagerReceiver(HttpReceiver):
    urls: Annotated[OneOrMore[SecretUrl], Field(min_length=1)]

    at_once = 8
    repeat_s = 60.0
    takes_any_date = True

    async def send(self, message: PageMessage) -> None:
        skew = self._skew
        await self._send_to_all(message)
        if self._skew != skew:
            await self._send_to_all(message)

    async def _send_to_all(self, message: PageMessage) -> None:
        now = self.their_now()
        elapsed = now - timedelta(seconds=1)
        severity = message.incident.severity
        ends = elapsed if message.event == "resolved" else now + _VALID_FOR
        alerts = [_alert(message, severity, ends)]
        if severity == "page" and "notice" in self.severities:
            alerts.append(_alert(message, "notice", elapsed))
        bases = (url.get_secret_value().rstrip("/").removesuffix(_PATH) for url in self.urls)
        posts = (self.post(base + _PATH, alerts) for base in bases)
        errors = list(filter(None, await asyncio.gather(*posts, return_exceptions=True)))
        if len(errors) == len(self.urls):
            raise max(errors, key=lambda error: getattr(error, "tries", 1) or math.inf)
        # One replica is enough to page, and the repeats bring the others up to date.
        for error in errors:
            reason = str(error) if isinstance(error, DeliveryError) else type(error).__name__
            if is_news(message.receiver, reason):
                _log.debug("one of the urls of %s failed: %s", message.receiver, reason)


RECEIVER = AlertmanagerReceiver
