"""Reading jobs and incidents back from the database. Everything here blocks."""

import json
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, TypeVar

import sqlalchemy as sql

from stallwatch_server.config.settings import Right
from stallwatch_server.document.model import Document, Incident, JobSummary
from stallwatch_server.incidents.book import HISTORY, Record
from stallwatch_server.store.rows import EPOCH, Position, Snapshot, StoredJob, microseconds
from stallwatch_server.store.schema import incidents, jobs, outbox, promises, silences
from stallwatch_server.text.words import printable

Query = TypeVar("Query", bound=sql.Select[*tuple[Any, ...]])
Columns = Mapping[str, str | None]
"""The values that rows must have. ``None`` matches any."""


def load_job(connection: sql.Connection, job_id: str) -> StoredJob | None:
    row = connection.execute(jobs.select().where(jobs.c.id == job_id)).first()
    if row is None:
        return None
    summary = JobSummary.model_validate_json(row.summary)
    document = Document.model_validate_json(row.document) if row.document else Document(job=summary)
    document.job = summary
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
    unsent = sql.select(outbox.c.body).where(outbox.c.job_id == job_id).order_by(outbox.c.position)
    return StoredJob(row.owner, document, records, list(connection.scalars(unsent)))


def take_job(connection: sql.Connection, job_id: str, owner: str, replica: str) -> StoredJob | None:
    if replica:
        is_theirs = (jobs.c.id == job_id) & (jobs.c.owner == owner)
        connection.execute(jobs.update().where(is_theirs).values(replica=replica))
    return load_job(connection, job_id)


def load_snapshot(connection: sql.Connection, replica: str) -> Snapshot:
    own = sql.select(jobs.c.id).where(jobs.c.active, jobs.c.replica == replica)
    return Snapshot(
        [job for job_id in connection.scalars(own).all() if (job := load_job(connection, job_id))],
        list(connection.scalars(sql.select(silences.c.body))),
    )


def find_promise(connection: sql.Connection, digest: str) -> tuple[Right, str, str] | None:
    row = connection.execute(promises.select().where(promises.c.id == digest)).first()
    return (row.may, row.owner, row.job_id) if row else None


def delete_older(connection: sql.Connection, cutoff: datetime) -> None:
    oldest = microseconds(cutoff)
    connection.execute(incidents.delete().where(incidents.c.resolved_us < oldest))
    connection.execute(jobs.delete().where(~jobs.c.active, jobs.c.updated_us < oldest))
    connection.execute(promises.delete().where(promises.c.job_id.not_in(sql.select(jobs.c.id))))


def _matching(query: Query, table: sql.Table, columns: Columns) -> Query:
    for name, value in columns.items():
        if value is not None:
            query = query.where(table.c[name] == printable(value))
    return query


def _page(query: Query, time: sql.Column[int], after: Position | None, limit: int) -> Query:
    key = time.table.c.id
    if after:
        query = query.where((time < after[0]) | ((time == after[0]) & (key < after[1])))
    return query.order_by(time.desc(), key.desc()).limit(limit)


def list_jobs(
    connection: sql.Connection,
    after: Position | None,
    limit: int,
    known_as: str | None,
    replica: str | None,
    only_active: bool,
    columns: Columns,
) -> list[JobSummary]:
    """Those that are not in this server's memory."""
    elsewhere = jobs.c.active & (jobs.c.replica != (replica or ""))
    wanted = elsewhere if only_active else elsewhere | ~jobs.c.active
    query = _matching(sql.select(jobs.c.summary).where(wanted), jobs, columns)
    if known_as is not None:
        names = (jobs.c.id, jobs.c.name, jobs.c.scheduler_id)
        query = query.where(sql.or_(*(name == printable(known_as) for name in names)))
    bodies = connection.scalars(_page(query, jobs.c.started_us, after, limit))
    return [JobSummary.model_validate_json(body) for body in bodies]


def list_incidents(
    connection: sql.Connection,
    after: Position | None,
    limit: int,
    open_beside: str | None,
    columns: Columns,
) -> list[Incident]:
    """With ``open_beside``, only the open ones of the other replicas."""
    query = _matching(sql.select(incidents.c.body), incidents, columns)
    if open_beside:
        elsewhere = sql.select(jobs.c.id).where(jobs.c.active, jobs.c.replica != open_beside)
        query = query.where(incidents.c.resolved_us.is_(None), incidents.c.job_id.in_(elsewhere))
    bodies = connection.scalars(_page(query, incidents.c.opened_us, after, limit))
    return [Record.model_validate_json(body).incident for body in bodies]


def blamed_hosts(
    connection: sql.Connection, since: datetime, columns: Columns
) -> dict[str, tuple[list[str], str, str, datetime, bool]]:
    """Of each page, by its id: hosts, kind, job, time, and whether the job itself was at fault."""
    is_own = incidents.c.body.contains('"is_own_fault":true', autoescape=True)
    each = incidents.c
    query = sql.select(each.id, each.hosts, each.kind, each.job_id, each.opened_us, is_own)
    query = query.where(each.opened_us >= microseconds(since))
    return {
        key: (json.loads(hosts), kind, job_id, EPOCH + timedelta(microseconds=opened), own)
        for key, hosts, kind, job_id, opened, own in connection.execute(
            _matching(query, incidents, {**columns, "severity": "page"})
        )
    }
