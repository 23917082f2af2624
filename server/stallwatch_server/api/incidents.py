"""Listing and acknowledging incidents, and the hosts that they blame."""

import time
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Path, Query

from stallwatch_agent.wire.report import JOB_ID_PATTERN
from stallwatch_server.api import common
from stallwatch_server.api.common import AnyCaller, Cursor, Limit, Reader, TheMonitor, problems
from stallwatch_server.diagnosis.model import Kind, Severity
from stallwatch_server.document import Incident, Model
from stallwatch_server.errors import Refusal
from stallwatch_server.paging.routing import PROGRAM_KINDS
from stallwatch_server.store import rows

router = APIRouter(tags=["incidents"])


class IncidentPage(Model):
    incidents: list[Incident]
    next: str | None
    complete: bool
    """False where the database was away, so that past incidents are missing."""


class Host(Model):
    host: str
    incidents: int
    suspect: int
    """Those of them that the host itself may have caused."""
    jobs: int
    kinds: dict[str, int]
    last_at: datetime


class HostList(Model):
    nodes: list[Host]


@router.get("/api/v1/incidents")
async def list_incidents(
    monitor: TheMonitor,
    caller: Reader,
    job: Annotated[str | None, Query(pattern=JOB_ID_PATTERN)] = None,
    kind: Kind | None = None,
    severity: Severity | None = None,
    only_open: Annotated[bool, Query(alias="open")] = False,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> IncidentPage:
    """Newest first."""
    after = common.position_of(cursor)
    in_memory = (
        record.incident
        for watched in common.visible_jobs(monitor, caller)
        if job in (None, watched.id)
        for record in (watched.book.open_records() if only_open else watched.book.records.values())
        if kind in (None, record.incident.kind) and severity in (None, record.incident.severity)
    )
    columns = {"job_id": job, "kind": kind, "severity": severity} | common.scope(caller, "job_id")
    stored = partial(rows.list_incidents, after=after, limit=limit + 1, **columns)
    is_all_in_memory = only_open or job not in (None, columns["job_id"])
    incidents, following, is_complete = await common.merged_page(
        in_memory,
        None if is_all_in_memory else monitor.journal.query(stored),
        lambda incident: (rows.microseconds(incident.opened_at), incident.id),
        after,
        limit,
    )
    return IncidentPage(incidents=incidents, next=following, complete=is_complete)


@router.post("/api/v1/incidents/{incident_id}/ack", responses=problems(404))
async def acknowledge(
    monitor: TheMonitor, caller: AnyCaller, incident_id: Annotated[str, Path(max_length=64)]
) -> Incident:
    """Say that someone is on it. No more updates are sent; the resolution still is."""
    caller.need_to_manage()
    for job in common.visible_jobs(monitor, caller):
        record = job.book.records.get(incident_id)
        if record is None or not record.is_open:
            continue
        if record.incident.acknowledged_at is None:
            record.incident.acknowledged_at = datetime.now(UTC)
            record.incident.acknowledged_by = caller.name
            monitor.review(job, [record], time.monotonic())
        await common.confirm_stored(monitor)
        return record.incident
    raise Refusal(404, "there is no open incident of that id that you may see")


@router.get("/api/v1/nodes")
async def rank_hosts(
    monitor: TheMonitor,
    caller: Reader,
    seconds: Annotated[float, Query(gt=0, le=1e9, description="How far back.")] = 30 * 86400,
    limit: Limit = 100,
) -> HostList:
    """Hosts by the pages that blamed them, the most suspect first."""
    since = datetime.now(UTC) - timedelta(seconds=seconds)
    await monitor.journal.flushed(1.0)
    pages = await monitor.journal.query(
        partial(rows.blamed_hosts, since=since, **common.scope(caller, "job_id"))
    )
    by_host: dict[str, list[tuple[str, str, datetime]]] = defaultdict(list)
    for blamed, kind, job_id, opened_at in pages:
        for host in blamed:
            by_host[host].append((kind, job_id, opened_at))
    hosts = [
        Host(
            host=host,
            incidents=len(found),
            suspect=sum(kind not in PROGRAM_KINDS for kind, _, _ in found),
            jobs=len({job_id for _, job_id, _ in found}),
            kinds=dict(Counter(kind for kind, _, _ in found).most_common()),
            last_at=max(opened_at for _, _, opened_at in found),
        )
        for host, found in by_host.items()
    ]
    hosts.sort(key=lambda host: (-host.suspect, -host.jobs, -host.incidents, host.host))
    return HostList(nodes=hosts[:limit])
