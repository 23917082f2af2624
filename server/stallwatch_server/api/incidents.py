"""Listing and acknowledging incidents, and the hosts that they blame."""

import time
from collections import Counter, defaultdict
from datetime import datetime, timedelta
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Path, Query

from stallwatch_agent.wire.report import JOB_ID_PATTERN
from stallwatch_server.api import common
from stallwatch_server.api.common import (
    AnyCaller,
    Cursor,
    JobId,
    Limit,
    Reader,
    TheMonitor,
    problems,
)
from stallwatch_server.api.jobs import find_document
from stallwatch_server.config.clock import utc_now
from stallwatch_server.config.errors import Refusal
from stallwatch_server.diagnosis.model import Severity
from stallwatch_server.document.model import Incident, Kind, Model
from stallwatch_server.paging.routing import PROGRAM_KINDS
from stallwatch_server.store import queries, rows
from stallwatch_server.store.journal import Unavailable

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
    replica = monitor.journal.replica
    stored = partial(
        queries.list_incidents,
        after=after,
        limit=limit + 1,
        open_beside=replica if only_open else None,
        columns=columns,
    )
    is_all_in_memory = (only_open and not replica) or job not in (None, columns["job_id"])
    incidents, following, is_complete = await common.merged_page(
        in_memory,
        None if is_all_in_memory else monitor.journal.query(stored),
        lambda incident: (rows.microseconds(incident.opened_at), incident.id),
        after,
        limit,
    )
    return IncidentPage(incidents=incidents, next=following, complete=is_complete)


@router.post("/api/v1/jobs/{job_id}/incidents/{incident_id}/ack", responses=problems(404))
async def acknowledge(
    monitor: TheMonitor,
    caller: AnyCaller,
    job_id: JobId,
    incident_id: Annotated[str, Path(max_length=64)],
) -> Incident:
    """Say that someone is on it. No more updates are sent; the resolution still is."""
    caller.need_to_manage()
    document = await find_document(monitor, caller, job_id, ranks=False)
    if not any(one.id == incident_id and not one.resolved_at for one in document.incidents):
        raise Refusal(404, f"{job_id} has no open incident of that id")
    job = monitor.jobs.get(job_id)
    if job is None:
        # A job that a replica has inherited and that no longer reports: take it from there.
        stored = await monitor.journal.query(partial(queries.load_job, job_id=job_id))
        job = await monitor.claim(job_id, stored.owner if stored else caller.owner)
    record = job.book.records.get(incident_id)
    if record is None:
        raise Unavailable
    if record.incident.acknowledged_at is None:
        record.incident.acknowledged_at = utc_now()
        record.incident.acknowledged_by = caller.name
        monitor.review(job, [record], time.monotonic())
    await common.confirm_stored(monitor)
    return record.incident


@router.get("/api/v1/nodes")
async def rank_hosts(
    monitor: TheMonitor,
    caller: Reader,
    seconds: Annotated[float, Query(gt=0, le=1e9, description="How far back.")] = 30 * 86400,
    limit: Limit = 100,
) -> HostList:
    """Hosts by the pages that blamed them, the most suspect first."""
    since = utc_now() - timedelta(seconds=seconds)
    stored = partial(queries.blamed_hosts, since=since, columns=common.scope(caller, "job_id"))
    pages = await monitor.journal.query(stored) or {}
    for job in common.visible_jobs(monitor, caller):
        for record in job.book.records.values():
            one = record.incident
            if record.is_page and one.opened_at >= since:
                pages[one.id] = one.hosts, one.kind, job.id, one.opened_at, record.is_own_fault
    by_host: dict[str, list[tuple[str, str, datetime, bool]]] = defaultdict(list)
    for blamed, kind, job_id, opened_at, is_own_fault in pages.values():
        for host in blamed:
            by_host[host].append((kind, job_id, opened_at, is_own_fault or kind in PROGRAM_KINDS))
    hosts = [
        Host(
            host=host,
            incidents=len(found),
            suspect=sum(not is_own for *_, is_own in found),
            jobs=len({job_id for _, job_id, *_ in found}),
            kinds=dict(Counter(kind for kind, *_ in found).most_common()),
            last_at=max(opened_at for _, _, opened_at, _ in found),
        )
        for host, found in by_host.items()
    ]
    hosts.sort(key=lambda host: (-host.suspect, -host.jobs, -host.incidents, host.host))
    return HostList(nodes=hosts[:limit])
