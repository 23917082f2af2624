"""Pages a user's own webhook for a job that a central server watches.

The user's process does the sending, since nothing in a report may make a server fetch a URL.
"""

import asyncio
import contextlib
import ssl
import time

import httpx2
from pydantic import ValidationError

from stallwatch_server.document import Document
from stallwatch_server.headlines import Json
from stallwatch_server.incidents import Record
from stallwatch_server.monitor import Monitor
from stallwatch_server.network import is_local
from stallwatch_server.watched import WatchedJob

_POLL_S = 0.5


async def relay(monitor: Monitor, job: WatchedJob, upstream: Json, stop: asyncio.Event) -> None:
    trust = ssl.create_default_context(cafile=upstream.get("ca_file"))
    is_direct = is_local(httpx2.URL(upstream["url"]).host)
    client = httpx2.AsyncClient(
        base_url=upstream["url"],
        headers={"Authorization": f"Bearer {upstream['token']}"} if upstream.get("token") else {},
        verify=trust,
        transport=httpx2.AsyncHTTPTransport(verify=trust) if is_direct else None,
        timeout=3,
    )
    earlier: set[str] | None = None
    async with client:
        while True:
            is_last = stop.is_set()
            with contextlib.suppress(httpx2.HTTPError, ValidationError):
                response = await client.get(f"/api/v1/jobs/{job.id}", params={"ranks": "false"})
                document = Document.model_validate_json(response.raise_for_status().content)
                if earlier is None:
                    earlier = {
                        incident.id for incident in document.incidents if incident.resolved_at
                    }
                _mirror(monitor, job, document, earlier)
            if is_last:
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _POLL_S)


def _mirror(monitor: Monitor, job: WatchedJob, document: Document, earlier: set[str]) -> None:
    job.remember(document.job)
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
