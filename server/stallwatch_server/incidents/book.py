"""Turns the findings of one job, pass after pass, into incidents that open, change and resolve."""

import zlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from pydantic import Field

from stallwatch_server.diagnosis.model import CONTACT, STALL, Diagnosis, Finding, Job, Severity
from stallwatch_server.document.model import Incident, Model, Resolution
from stallwatch_server.incidents.describe import incident_from, incident_id

HISTORY = 50
"""How many resolved pages, and how many resolved notices, a job's document lists."""

_STALL_GONE_S = 60.0
"""A stall that is no longer found, in a job not seen to move, resolves after this."""
_OTHER_GONE_S = 15.0
"""Bridges the gap between a prediction and the hang, and a figure that hovers at its threshold."""

_CERTAINTY = {"predicted": 0, "likely": 1, "proven": 2}
_DIAGNOSED = (
    "kind",
    "certainty",
    "ranks",
    "hosts",
    "waiting",
    "summary",
    "advice",
    "evidence",
    "stalled_seconds",
    "wasted_rank_hours",
)


class Told(Model):
    """What one receiver knows of an incident."""

    severity: Severity
    gist: str
    updates: int = 0
    acknowledged: bool = False
    resolved: bool = False
    shadow: bool = False
    at: float = Field(default=float("-inf"), exclude=True)


class Record(Model):
    """An incident with what is needed to carry it on after a restart. A stored format."""

    incident: Incident
    topics: list[str] = Field(default_factory=list)
    origin: str = ""
    """The id of the first incident that had this evidence."""
    occurrence: int = 0
    is_own_fault: bool = False
    """Its hosts are not to be suspected."""
    told: dict[str, Told] = Field(default_factory=dict)

    @property
    def is_open(self) -> bool:
        return self.incident.resolved_at is None

    @property
    def is_page(self) -> bool:
        return self.incident.severity == "page"

    @property
    def is_in_delivery(self) -> bool:
        return any(delivery.state == "pending" for delivery in self.incident.deliveries)


@dataclass(slots=True)
class _Sighting:
    """The job's progress when an incident was last confirmed."""

    watched: int
    progress: int
    missing_since: float | None = None


def gist(incident: Incident) -> str:
    """Changes with the diagnosis, and not with wording whose numbers tick."""
    suspects = set(incident.ranks)
    located = any(line.where and suspects.intersection(line.ranks) for line in incident.evidence)
    ranks = f"{len(suspects)}:{zlib.crc32(array('q', sorted(suspects)))}"
    return f"{incident.kind} {incident.certainty} {ranks} {located}"


class IncidentBook:
    def __init__(self) -> None:
        self.records: dict[str, Record] = {}
        self._sightings: dict[str, _Sighting] = {}

    def adopt(self, stored: Iterable[Record]) -> None:
        records = {record.incident.id: record for record in stored} | self.records
        self.records = dict(sorted(records.items(), key=lambda item: item[1].incident.opened_at))

    @property
    def has_open(self) -> bool:
        return any(record.is_open for record in self.records.values())

    def open_records(self) -> list[Record]:
        return [record for record in self.records.values() if record.is_open]

    def stall(self) -> Record | None:
        return self._holder(STALL)

    def update(self, job: Job, diagnosis: Diagnosis, now: float, at: datetime) -> list[Record]:
        """Take in one diagnosis, and return the records that changed in more than their wording."""
        before = {r.incident.id: (r, _essence(r)) for r in self.open_records()}
        if not before and not diagnosis.findings:
            return []
        progress = sum(rank.report.progress for rank in job.ranks.values())
        current = _Sighting(len(job.ranks), progress)
        for record in self.open_records():
            if job.attempt > record.incident.attempt:
                self.resolve(record, "restarted", at)

        found: set[str] = set()
        for finding in sorted(diagnosis.findings, key=lambda finding: finding.topic != STALL):
            if finding.topic == CONTACT and (stall := self.stall()) and stall.is_page:
                continue  # Whoever was paged for that has probably ended the job.
            continued = self._continued_by(finding, at)
            if continued and continued.incident.id in found:
                continue
            if continued:
                self._revise(continued, finding, job, current, at)
            if continued is None or not continued.is_open:
                continued = self._open(finding, job, diagnosis, current, at)
            if continued:
                found.add(continued.incident.id)

        for record in self.open_records():
            if record.incident.id in found:
                continue
            if not diagnosis.conclusive:
                self._sighting(record, current).missing_since = None
            elif resolution := self._why_gone(record, job, diagnosis, current, now):
                self.resolve(record, resolution, at)

        changed = [record for record, was in before.values() if _essence(record) != was]
        return changed + [r for r in self.open_records() if r.incident.id not in before]

    def resolve(self, record: Record, resolution: Resolution, at: datetime) -> None:
        record.incident.resolved_at = max(at, record.incident.opened_at)
        record.incident.resolution = resolution
        self._sightings.pop(record.incident.id, None)

    def _holder(self, topic: str) -> Record | None:
        return next((r for r in reversed(self.open_records()) if topic in r.topics), None)

    def _continued_by(self, finding: Finding, at: datetime) -> Record | None:
        holder = self._holder(finding.topic)
        if holder and (finding.topic != STALL or holder.is_page):
            return holder
        # One fault can be found both as a prediction and as the stall that it foretold.
        for record in self.open_records():
            is_counterpart = (STALL in record.topics) != (finding.topic == STALL)
            is_counterpart &= CONTACT not in (finding.topic, *record.topics)
            if is_counterpart and record.incident.kind == finding.kind:
                if holder:
                    self.resolve(holder, "merged", at)
                record.topics.append(finding.topic)
                return record
        return holder

    def _open(
        self, finding: Finding, job: Job, diagnosis: Diagnosis, current: _Sighting, at: datetime
    ) -> Record | None:
        origin = incident_id(finding, job)
        earlier = [record for record in self.records.values() if record.origin == origin]
        if diagnosis.state in ("finished", "failed") and any(
            record.incident.resolution in ("ended", "cancelled") for record in earlier
        ):
            return None
        occurrence = max((record.occurrence + 1 for record in earlier), default=0)
        incident = incident_from(finding, job, at)
        incident.id = incident_id(finding, job, occurrence)
        record = Record(
            incident=incident, topics=[finding.topic], origin=origin, occurrence=occurrence
        )
        record.is_own_fault = finding.is_own_fault
        self.records[incident.id] = record
        self._sightings[incident.id] = _Sighting(current.watched, current.progress)
        self._trim()
        return record

    def _revise(
        self, record: Record, finding: Finding, job: Job, current: _Sighting, at: datetime
    ) -> None:
        incident = record.incident
        sighting = self._sighting(record, current)
        sighting.missing_since = None
        if record.is_page:
            if finding.kind != incident.kind and ender(job):
                return  # What ending a job does to its ranks must not replace the diagnosis.
            if finding.severity == "notice" or (
                _CERTAINTY[finding.certainty] < _CERTAINTY[incident.certainty]
            ):
                # Less is known for a while after a restart, which is no news about the job.
                if current.progress <= sighting.progress:
                    return
                if finding.topic == STALL and finding.severity == "notice":
                    if record.topics == [STALL]:
                        self.resolve(record, "recovered", at)
                    return
        if finding.topic != STALL and STALL in record.topics:
            record.topics.remove(STALL)
        latest = incident_from(finding, job, at)
        if finding.topic == STALL and latest.stalled_seconds is None:
            latest.stalled_seconds = incident.stalled_seconds
            latest.wasted_rank_hours = incident.wasted_rank_hours
        for name in _DIAGNOSED:
            setattr(incident, name, getattr(latest, name))
        record.is_own_fault = finding.is_own_fault
        if finding.severity == "page":
            incident.severity = "page"
        sighting.progress = current.progress

    def _sighting(self, record: Record, current: _Sighting) -> _Sighting:
        sighting = self._sightings.get(record.incident.id)
        # While nodes come back after a restart, the sum of progress grows without any being made.
        if sighting is None or sighting.watched != current.watched:
            sighting = _Sighting(current.watched, current.progress)
            self._sightings[record.incident.id] = sighting
        return sighting

    def _why_gone(
        self, record: Record, job: Job, diagnosis: Diagnosis, current: _Sighting, now: float
    ) -> Resolution | None:
        ended_by = ender(job)
        if ended_by == "user":
            return "cancelled"
        if diagnosis.state == "finished":
            return "ended"
        if CONTACT not in record.topics and (diagnosis.state == "failed" or ended_by):
            # Someone still has to look at a job that its fault has ended.
            return None if record.is_page else "ended"
        sighting = self._sighting(record, current)
        if sighting.missing_since is None:
            sighting.missing_since = now
        missing_s = now - sighting.missing_since
        if CONTACT in record.topics:
            is_gone = diagnosis.state != "failed"
        elif STALL not in record.topics:
            is_gone = missing_s >= _OTHER_GONE_S and diagnosis.state != "stalled"
        elif record.is_page:
            is_overdue = missing_s >= _STALL_GONE_S and diagnosis.state != "paused"
            is_gone = current.progress > sighting.progress or is_overdue
        else:
            is_gone = True
        return "recovered" if is_gone else None

    def _trim(self) -> None:
        done = [r for r in self.records.values() if not r.is_open and not r.is_in_delivery]
        for is_page in (True, False):
            for record in [r for r in done if r.is_page == is_page][:-HISTORY]:
                del self.records[record.incident.id]


def _essence(record: Record) -> tuple[object, ...]:
    return record.is_open, record.is_page, tuple(record.topics), gist(record.incident)


def ender(job: Job) -> str | None:
    """Who has told the job to stop, if anyone."""
    endings = [node.ending for node in job.nodes if node.ending]
    if any(ending.by_stallwatch for ending in endings):
        return "stallwatch"
    return "user" if any(ending.cancelled_s is not None for ending in endings) else None
