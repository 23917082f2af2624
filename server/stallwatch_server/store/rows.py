"""Jobs and incidents as rows, and as they come back."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from stallwatch_server.document.model import Document, JobSummary, RankRow
from stallwatch_server.incidents.book import Record
from stallwatch_server.text.words import printable

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

Row = dict[str, Any]
TableName = Literal["jobs", "documents", "incidents", "outbox", "silences", "promises"]
"""A job's document is a column of ``jobs``, which is written far less often than the others."""

Position = tuple[int, str]
"""A place in a list that runs from the newest to the oldest."""


@dataclass(slots=True)
class StoredJob:
    owner: str
    document: Document
    records: list[Record]
    messages: list[str]
    """Not yet delivered, in their order."""


@dataclass(slots=True)
class Snapshot:
    """What a restarted server carries on with."""

    jobs: list[StoredJob]
    silences: list[str]


def microseconds(moment: datetime | None) -> int:
    return ((moment or EPOCH) - EPOCH) // timedelta(microseconds=1)


def job_row(owner: str, job: JobSummary, at: datetime, is_in_memory: bool = True) -> Row:
    """PostgreSQL's text holds no NUL, hence ``printable``."""
    return {
        "owner": owner,
        "user_name": printable(job.user),
        "name": printable(job.name),
        "scheduler_id": job.scheduler_id and printable(job.scheduler_id),
        "active": is_in_memory,
        "started_us": microseconds(job.started_at),
        "updated_us": microseconds(at),
        "summary": job.model_dump_json(),
    }


def encode_ranks(ranks: list[RankRow]) -> str:
    """A large job's rows take ten times the memory of their text, so they are never all made."""
    return ",".join(row.model_dump_json() for row in ranks)


def document_row(owner: str, document: Document, encoded_ranks: Iterable[str]) -> Row:
    rest = document.model_dump_json(exclude={"incidents", "undelivered", "ranks"})
    text = f'{{"ranks":[{",".join(encoded_ranks)}],{rest.removeprefix("{")}'
    return {"job_id": document.job.id, "owner": owner, "document": text}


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
