"""Pages a user's own webhook for a job that a central server watches.

The user's process does the sending, since nothing in a report may make a server fetch a URL.
"""

import asyncio
import contextlib
import ssl
import time

import httpx2
from pydantic import ValidationError

from stallwatch_agent.wire.backoff import backoff_s, seconds_in_header
from stallwatch_server.config.network import is_local
from stallwatch_server.document.headlines import Json
from stallwatch_server.document.model import Document
from stallwatch_server.incidents.book import Record
from stallwatch_server.monitor.monitor import Monitor
from stallwatch_server.monitor.watched import WatchedJob

_POLL_S = 0.5


class Relay:
    def __init__(self, monitor: Monitor, job: WatchedJob, upstream: Json) -> None:
        trust = ssl.create_default_context(cafile=upstream.get("ca_file"))
        is_direct = is_local(httpx2.URL(upstream["url"]).host)
        self._client = httpx2.AsyncClient(
            base_url=upstream["url"],
            headers={"Authorization": f"Bearer {upstream['token']}"} if upstream["token"] else {},
            verify=trust,
            transport=httpx2.AsyncHTTPTransport(verify=trust) if is_direct else None,
            timeout=3,
        )
        self._monitor = monitor
        self._job = job
        self._earlier: set[str] | None = None
        self._failures = 0
        self._pause_s = _POLL_S

    async def follow(self, stop: asyncio.Event) -> None:
        while not stop.is_set():
            await self.poll()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), self._pause_s)

    async def poll(self) -> None:
        job, response = self._job, None
        try:
            response = await self._client.get(f"/api/v1/jobs/{job.id}", params={"ranks": "false"})
            document = Document.model_validate_json(response.raise_for_status().content)
        except (httpx2.HTTPError, ValidationError):
            if response is None or response.status_code != 404:  # It has yet to report.
                self._failures += 1
                asked_s = seconds_in_header(response.headers.get("Retry-After") if response else "")
                self._pause_s = backoff_s(self._failures, asked_s)
            return
        self._failures, self._pause_s = 0, _POLL_S
        if self._earlier is None:
            self._earlier = {each.id for each in document.incidents if each.resolved_at}
        _mirror(self._monitor, job, document, self._earlier)


def _mirror(monitor: Monitor, job: WatchedJob, document: Document, earlier: set[str]) -> None:
    job.remember(document.job, time.monotonic())
    for incident in document.incidents:
        record = job.book.records.get(incident.id)
        if incident.id in earlier or (record and not record.is_open):
            continue
        if record is None:
            if incident.held:
                continue
            # One that opened and resolved between two polls is still a page and its resolution.
            opened = incident.model_copy(update={"resolved_at": None, "deliveries": []})
            record = job.book.records[incident.id] = Record(incident=opened)
            monitor.review(job, [record], time.monotonic())
        if not incident.held or incident.resolved_at:
            incident.deliveries = record.incident.deliveries
            record.incident = incident
            monitor.review(job, [] if record.is_open else [record], time.monotonic())
