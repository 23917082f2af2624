"""Jobs and incidents as rows, and the queries that read them back."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sql

from stallwatch_server.document import Document, Incident, JobSummary
from stallwatch_server.headlines import printable
from stallwatch_server.incidents import HISTORY, Record
from stallwatch_server.store.database import Row
from stallwatch_server.store.schema import incidents, jobs, outbox, silences

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

Position = tuple[int, str]
"""A place in a list that runs from the newest to the oldest."""


@dataclass(slots=True)
class StoredJob:
    owner: str
    document: Document
    records: list[Record]


@dataclass(slots=True)
class Snapshot:
    """What a restarted server carries on with."""

    jobs: list[StoredJob]
    messages: list[str]
    silences: list[str]


def microseconds(moment: datetime | None) -> int:
    return ((moment or _EPOCH) - _EPOCH) // timedelta(microseconds=1)


def job_row(owner: str, job: JobSummary, at: datetime, final: Document | None = None) -> Row:
    """With ``final``, the job has left memory. PostgreSQL's text holds no NUL, hence printable."""
    return {
        "owner": owner,
        "user_name": printable(job.user),
        "name": printable(job.name),
        "scheduler_id": job.scheduler_id and printable(job.scheduler_id),
        "active": final is None,
        "started_us": microseconds(job.started_at),
        "updated_us": microseconds(at),
        "summary": job.model_dump_json(),
        "document": final and final.model_dump_json(exclude={"incidents", "undelivered"}),
    }


def incident_row(owner: str, job: JobSummary, record: Record) -> Row:
    incident = record.incident
    return {
        "owner": owner,
        "user_name": printable(job.user),
        "job_id": job.id,
        "kind": incident.kind,
        "severity": incident.severity,
        "hosts": json.dumps(incident.hosts),
        "opened_us": microseconds(incident.opened_at),
        "resolved_us": incident.resolved_at and microseconds(incident.resolved_at),
        "body": record.model_dump_json(),
    }


def load_job(connection: sql.Connection, job_id: str) -> StoredJob | None:
    row = connection.execute(jobs.select().where(jobs.c.id == job_id)).first()
    if row is None:
        return None
    if row.document:
        document = Document.model_validate_json(row.document)
    else:
        document = Document(job=JobSummary.model_validate_json(row.summary))
    latest = (
        sql.select(incidents.c.body)
        .where(incidents.c.job_id == job_id, incidents.c.owner == row.owner)
        .order_by(incidents.c.resolved_us.is_not(None), incidents.c.opened_us.desc())
        .limit(HISTORY)
    )
    records = [
        Record.model_validate_json(body)
        for severity in ("page", "notice")
        for body in connection.scalars(latest.where(incidents.c.severity == severity))
    ]
    records.sort(key=lambda record: record.incident.opened_at)
    return StoredJob(row.owner, document, records)


def load_snapshot(connection: sql.Connection) -> Snapshot:
    active = connection.scalars(sql.select(jobs.c.id).where(jobs.c.active)).all()
    return Snapshot(
        [job for job_id in active if (job := load_job(connection, job_id))],
        list(connection.scalars(sql.select(outbox.c.body).order_by(outbox.c.position))),
        list(connection.scalars(sql.select(silences.c.body))),
    )


def delete_older(connection: sql.Connection, cutoff: datetime) -> None:
    oldest = microseconds(cutoff)
    connection.execute(incidents.delete().where(incidents.c.resolved_us < oldest))
    connection.execute(jobs.delete().where(~jobs.c.active, jobs.c.updated_us < oldest))


def _matching(query: sql.Select[Any], table: sql.Table, **columns: str | None) -> sql.Select[Any]:
    for name, value in columns.items():
        if value is not None:
            query = query.where(table.c[name] == printable(value))
    return query


def _page(
    query: sql.Select[Any], time: sql.Column[int], after: Position | None, limit: int
) -> sql.Select[Any]:
    key = time.table.c.id
    if after:
        query = query.where((time < after[0]) | ((time == after[0]) & (key < after[1])))
    return query.order_by(time.desc(), key.desc()).limit(limit)


def list_past_jobs(
    connection: sql.Connection,
    after: Position | None,
    limit: int,
    known_as: str | None,
    **columns: str | None,
) -> list[JobSummary]:
    query = _matching(sql.select(jobs.c.summary).where(~jobs.c.active), jobs, **columns)
    if known_as is not None:
        names = (jobs.c.id, jobs.c.name, jobs.c.scheduler_id)
        query = query.where(sql.or_(*(name == printable(known_as) for name in names)))
    bodies = connection.scalars(_page(query, jobs.c.started_us, after, limit))
    return [JobSummary.model_validate_json(body) for body in bodies]


def list_incidents(
    connection: sql.Connection, after: Position | None, limit: int, **columns: str | None
) -> list[Incident]:
    query = _matching(sql.select(incidents.c.body), incidents, **columns)
    bodies = connection.scalars(_page(query, incidents.c.opened_us, after, limit))
    return [Record.model_validate_json(body).incident for body in bodies]


def blamed_hosts(
    connection: sql.Connection, since: datetime, **columns: str | None
) -> list[tuple[list[str], str, str, datetime]]:
    """Hosts, kind, job and time of each page."""
    wanted = incidents.c["hosts", "kind", "job_id", "opened_us"]
    query = sql.select(wanted).where(incidents.c.opened_us >= microseconds(since))
    return [
        (json.loads(hosts), kind, job_id, _EPOCH + timedelta(microseconds=opened))
        for hosts, kind, job_id, opened in connection.execute(
            _matching(query, incidents, severity="page", **columns)
        )
    ]
