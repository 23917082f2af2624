"""The job document: what the API serves, ``--save`` writes and ``--json`` prints.

It is a stored format. Add fields with defaults; never rename or remove one.
"""

from datetime import datetime

from pydantic import BaseModel

from stallwatch_server.diagnosis.model import Certainty, Kind, Severity, State

SCHEMA_VERSION = 1


class JobSummary(BaseModel):
    id: str
    name: str
    attempt: int = 0
    state: State
    world_size: int
    watched: int
    user: str = ""
    scheduler_id: str | None = None
    frameworks: list[str] = []
    steps: int = 0
    not_watched: list[str] = []
    """What is not seen, and why."""


class EvidenceLine(BaseModel):
    ranks: list[int]
    what: str
    where: str | None = None


class Incident(BaseModel):
    id: str
    kind: Kind
    severity: Severity
    certainty: Certainty
    ranks: list[int]
    hosts: list[str]
    waiting: list[int]
    summary: str
    advice: str
    evidence: list[EvidenceLine]
    opened_at: datetime
    paged_at: datetime | None = None
    resolved_at: datetime | None = None
    stalled_seconds: float | None = None
    """How long the job had stood still when this was last updated."""


class Document(BaseModel):
    schema_version: int = SCHEMA_VERSION
    job: JobSummary
    incidents: list[Incident] = []
