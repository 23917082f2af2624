"""Turns the findings of one job, pass after pass, into incidents that open, change and resolve."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime

from stallwatch_server.config.clock import utc_now
from stallwatch_server.diagnosis.model import CONTACT, SCRIPT_TRACK, STALL, Diagnosis, Finding, Job
from stallwatch_server.document.model import Resolution
from stallwatch_server.incidents.describe import incident_from, incident_id
from stallwatch_server.incidents.record import HISTORY, IncidentRecord, gist

_STALL_GONE_S = 60.0
"""A stall that is no longer found, in a job not seen to move, resolves after this."""
_OTHER_GONE_S = 15.0
"""Bridges the gap between a prediction and the hang, and a figure that hovers at its threshold."""

_CERTAINTY = {"predicted": 0, "likely": 1, "proven": 2}
_DIAGNOSED = (
    *("kind", "certainty", "cause_certainty", "fault_in", "ranks", "hosts", "waiting"),
    *("summary", "advice", "evidence", "stage"),
)


@dataclass(slots=True)
class _Progress:
    """The job's progress when an incident was last confirmed."""

    watched: int
    progress: int
    missing_since: float | None = None


class IncidentTracker:
    def __init__(self) -> None:
        self.records: dict[str, IncidentRecord] = {}
        self._seen: dict[str, _Progress] = {}

    def adopt(self, stored: Iterable[IncidentRecord]) -> None:
        records = {record.incident.id: record for record in stored} | self.records
        self.records = dict(sorted(records.items(), key=lambda item: item[1].incident.opened_at))

    def open_records(self, track: int | None = None) -> list[IncidentRecord]:
        return [r for r in self.records.values() if r.is_open and track in (None, r.track)]

    def stall(self, track: int) -> IncidentRecord | None:
        return self._holder(STALL, track)

    def update_the_unseen(
        self, tracks: set[int], job: Job, diagnosis: Diagnosis, now: float
    ) -> list[IncidentRecord]:
        """Deal with the incidents of worlds that are not among ``tracks`` any more."""
        changed = []
        goes_on = diagnosis.conclusive and not any(node.ending for node in job.nodes)
        for track in {record.track for record in self.open_records()} - tracks:
            if track == SCRIPT_TRACK and goes_on:
                for record in self.open_records(track):
                    self.resolve(record, "recovered")
                    changed.append(record)
            gone = replace(job, track=track, ranks={}, attempt=job.info.restarts)
            changed += self.update(gone, replace(diagnosis, findings=()), now)
        return changed

    def update(self, job: Job, diagnosis: Diagnosis, now: float) -> list[IncidentRecord]:
        """Take in one diagnosis, and return the records that changed in more than their wording."""
        before = {r.incident.id: (r, _essence(r)) for r in self.open_records(job.track)}
        if not before and not diagnosis.findings:
            return []
        progress = sum(rank.report.progress for rank in job.ranks.values())
        current = _Progress(len(job.ranks), progress)
        for record in self.open_records(job.track):
            if job.attempt > record.incident.attempt:
                self.resolve(record, "restarted")

        found: set[str] = set()
        for finding in sorted(diagnosis.findings, key=lambda finding: finding.topic != STALL):
            if finding.topic == CONTACT and (stall := self.stall(job.track)) and stall.is_page:
                continue  # Whoever was paged for that has probably ended the job.
            continued = self._continued_by(finding, job.track)
            if continued and continued.incident.id in found:
                continue
            if continued:
                self._revise(continued, finding, job, current)
            if continued is None or not continued.is_open:
                continued = self._open(finding, job, diagnosis, current)
            if continued:
                found.add(continued.incident.id)

        for record in self.open_records(job.track):
            if record.incident.id in found:
                continue
            if not diagnosis.conclusive:
                self._last_seen(record, current).missing_since = None
            elif resolution := self._why_gone(record, job, diagnosis, current, now):
                self.resolve(record, resolution)

        changed = [record for record, was in before.values() if _essence(record) != was]
        return changed + [r for r in self.open_records(job.track) if r.incident.id not in before]

    def resolve(
        self, record: IncidentRecord, resolution: Resolution, at: datetime | None = None
    ) -> None:
        record.incident.resolved_at = max(at or utc_now(), record.incident.opened_at)
        record.incident.resolution = resolution
        self._seen.pop(record.incident.id, None)

    def _holder(self, topic: str, track: int) -> IncidentRecord | None:
        return next((r for r in reversed(self.open_records(track)) if topic in r.topics), None)

    def _continued_by(self, finding: Finding, track: int) -> IncidentRecord | None:
        holder = self._holder(finding.topic, track)
        if holder and (finding.topic != STALL or holder.is_page):
            return holder
        # One fault can be found both as a prediction and as the stall that it foretold.
        for record in self.open_records(track):
            is_counterpart = (STALL in record.topics) != (finding.topic == STALL)
            is_counterpart &= CONTACT not in (finding.topic, *record.topics)
            if is_counterpart and record.incident.kind == finding.kind:
                if holder:
                    self.resolve(holder, "merged")
                record.topics.append(finding.topic)
                return record
        return holder

    def _open(
        self, finding: Finding, job: Job, diagnosis: Diagnosis, current: _Progress
    ) -> IncidentRecord | None:
        origin = incident_id(finding, job)
        earlier = [record for record in self.records.values() if record.origin == origin]
        if diagnosis.state in ("finished", "failed") and any(
            record.incident.resolution in ("ended", "cancelled") for record in earlier
        ):
            return None
        occurrence = max((record.occurrence + 1 for record in earlier), default=0)
        incident = incident_from(finding, job, utc_now())
        incident.id = incident_id(finding, job, occurrence)
        record = IncidentRecord(
            incident=incident,
            topics=[finding.topic],
            origin=origin,
            occurrence=occurrence,
            track=job.track,
        )
        measured, incident.wasted_rank_hours = incident.wasted_rank_hours, 0.0
        self._count_waste(record, measured, incident.stalled_seconds)
        self.records[incident.id] = record
        self._seen[incident.id] = _Progress(current.watched, current.progress)
        self._trim()
        return record

    def _count_waste(self, record: IncidentRecord, hours: float, stalled_s: float | None) -> None:
        """Short of a stall, ``hours`` run from the ranks' start, and each must count only once."""
        incident = record.incident
        if stalled_s is None:
            counted = max(
                each.counted_rank_hours
                for each in (record, *self.records.values())
                if (each.track, each.incident.attempt) == (record.track, incident.attempt)
            )
            record.counted_rank_hours = max(counted, hours)
            hours = incident.wasted_rank_hours + record.counted_rank_hours - counted
        incident.stalled_seconds, incident.wasted_rank_hours = stalled_s, round(hours, 3)

    def _revise(
        self, record: IncidentRecord, finding: Finding, job: Job, current: _Progress
    ) -> None:
        incident = record.incident
        seen = self._last_seen(record, current)
        seen.missing_since = None
        if record.is_page:
            if finding.kind != incident.kind and ended_by(job):
                return  # What ending a job does to its ranks must not replace the diagnosis.
            if finding.severity == "notice" or (
                _CERTAINTY[finding.certainty] < _CERTAINTY[incident.certainty]
            ):
                # Less is known for a while after a restart, which is no news about the job.
                if current.progress <= seen.progress:
                    return
                if finding.topic == STALL and finding.severity == "notice":
                    if record.topics == [STALL]:
                        self.resolve(record, "recovered")
                    return
        if finding.topic != STALL and STALL in record.topics:
            record.topics.remove(STALL)
        latest = incident_from(finding, job, utc_now())
        if finding.topic != STALL or latest.stalled_seconds is not None:
            self._count_waste(record, latest.wasted_rank_hours, latest.stalled_seconds)
        for name in _DIAGNOSED:
            setattr(incident, name, getattr(latest, name))
        if finding.severity == "page":
            incident.severity = "page"
        seen.progress = current.progress

    def _last_seen(self, record: IncidentRecord, current: _Progress) -> _Progress:
        seen = self._seen.get(record.incident.id)
        # While nodes come back after a restart, the sum of progress grows without any being made.
        if seen is None or seen.watched != current.watched:
            seen = _Progress(current.watched, current.progress)
            self._seen[record.incident.id] = seen
        return seen

    def _why_gone(
        self, record: IncidentRecord, job: Job, diagnosis: Diagnosis, current: _Progress, now: float
    ) -> Resolution | None:
        ender = ended_by(job)
        if ender == "user":
            return "cancelled"
        if diagnosis.state == "finished":
            return "ended"
        if CONTACT not in record.topics and (diagnosis.state == "failed" or ender):
            # Someone still has to look at a job that its fault has ended.
            return None if record.is_page else "ended"
        seen = self._last_seen(record, current)
        if seen.missing_since is None:
            seen.missing_since = now
        missing_s = now - seen.missing_since
        if CONTACT in record.topics:
            is_gone = diagnosis.state != "failed"
        elif STALL not in record.topics:
            is_gone = missing_s >= _OTHER_GONE_S and diagnosis.state != "stalled"
        elif record.is_page:
            is_overdue = missing_s >= _STALL_GONE_S and diagnosis.state != "paused"
            is_gone = current.progress > seen.progress or is_overdue
        else:
            is_gone = True
        return "recovered" if is_gone else None

    def _trim(self) -> None:
        resolved = (record for record in self.records.values() if not record.is_open)
        done = [r for r in resolved if all(d.state != "pending" for d in r.incident.deliveries)]
        for is_page in (True, False):
            for record in [r for r in done if r.is_page == is_page][:-HISTORY]:
                del self.records[record.incident.id]


def _essence(record: IncidentRecord) -> tuple[object, ...]:
    incident = record.incident
    return record.is_open, record.is_page, tuple(record.topics), incident.fault_in, gist(incident)


def ended_by(job: Job) -> str | None:
    """Say who has told the job to stop, if anyone."""
    endings = [node.ending for node in job.nodes if node.ending]
    if any(ending.by_stallwatch for ending in endings):
        return "stallwatch"
    return "user" if any(ending.cancelled_s is not None for ending in endings) else None
