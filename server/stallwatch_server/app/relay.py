"""Pages a user's own webhook for a job that a central server watches.

The user's process does the sending, since nothing in a report may make a server fetch a URL.
"""

import asyncio
import contextlib
import logging
import ssl
import time

import httpx2
from pydantic import ValidationError

from stallwatch_agent.wire.backoff import backoff_s, seconds_in_header
from stallwatch_server.document.model import Document
from stallwatch_server.incidents.record import IncidentRecord
from stallwatch_server.monitor.job import WatchedJob
from stallwatch_server.monitor.monitor import Monitor
from stallwatch_server.paging.http_client import HttpClient

_log = logging.getLogger(__name__)
_POLL_S, _TIMEOUT_S = 0.5, 3.0


class Relay:
    def __init__(
        self, monitor: Monitor, job: WatchedJob, url: str, token: str, ca_file: str | None
    ) -> None:
        self._client = HttpClient(ssl.create_default_context(cafile=ca_file))
        self._url = f"{url.rstrip('/')}/api/v1/jobs/{job.id}?ranks=false"
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._review = monitor.responder.review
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
        response = None
        try:
            client = await self._client.to(self._url)
            response = await client.get(self._url, headers=self._headers, timeout=_TIMEOUT_S)
            document = Document.model_validate_json(response.raise_for_status().content)
        except (httpx2.HTTPError, ValidationError) as error:
            if response is None or response.status_code != 404:  # It has yet to report.
                _log.warning("the central server cannot be followed (%s)", type(error).__name__)
                self._failures += 1
                asked_s = seconds_in_header(response.headers.get("Retry-After") if response else "")
                self._pause_s = backoff_s(self._failures, asked_s)
            return
        self._failures, self._pause_s = 0, _POLL_S
        self._mirror(document, time.monotonic())

    def _mirror(self, document: Document, now: float) -> None:
        """Make the job's incidents here what they are there, and page for the difference."""
        if self._earlier is None:
            self._earlier = {each.id for each in document.incidents if each.resolved_at}
        job, records = self._job, self._job.incidents.records
        job.remember(document.job)
        if document.job.state != "unknown":
            job.heard_at = now
        for incident in document.incidents:
            record = records.get(incident.id)
            if incident.id in self._earlier or (not record.is_open if record else incident.held):
                continue
            if record is None:
                # One that opened and resolved between two polls is still a page and its resolution.
                opened = incident.model_copy(update={"resolved_at": None, "deliveries": []})
                record = records[incident.id] = IncidentRecord(incident=opened)
                self._review(job, [record], now)
            if not incident.held or incident.resolved_at:
                incident.deliveries = record.incident.deliveries
                record.incident = incident
                self._review(job, [] if record.is_open else [record], now)
