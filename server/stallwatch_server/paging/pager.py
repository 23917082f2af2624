"""Compares each incident with what its receivers were told, and sends the difference."""

import logging
import shlex
from collections import defaultdict, deque
from datetime import datetime

from stallwatch_server.document import Delivery, Event, Incident, JobSummary
from stallwatch_server.incidents import Record, Told, gist
from stallwatch_server.paging.outbox import Outbox
from stallwatch_server.paging.receiver import Message
from stallwatch_server.paging.routing import PROGRAM_KINDS, choose_receivers
from stallwatch_server.paging.silences import Silences
from stallwatch_server.settings import Settings

_log = logging.getLogger(__name__)

_FREE_PAGES = 3
"""A job that has paged this often within the window is flapping."""
_FLAP_WINDOW_S = 3600.0
_FLAP_HOLD_S = 300.0
_UPDATE_GAP_S = 5.0
_REGROUP_S = 60.0
"""When a node comes back its jobs recover one by one, and the last must not page for itself."""
_HOSTS_GROUPED = 16


def point_to(incident: Incident, public_url: str, is_central: bool) -> None:
    incident.url = f"{public_url}/#/jobs/{incident.job_id}/incidents/{incident.id}"
    server = ["--server", public_url] if is_central else []
    incident.command = shlex.join(["stallwatch", "why", incident.job_id, *server])


def note_delivery(incident: Incident, delivery: Delivery) -> None:
    """One entry per receiver and event."""
    key = delivery.receiver, delivery.event
    others = [other for other in incident.deliveries if (other.receiver, other.event) != key]
    incident.deliveries = [*others, delivery]


class Pager:
    def __init__(self, settings: Settings, outbox: Outbox, silences: Silences) -> None:
        self._settings = settings
        self._routes = settings.all_receivers
        self._outbox = outbox
        self._silences = silences
        self._page_times: dict[str, deque[float]] = defaultdict(deque)
        self._due_since: dict[str, float] = {}
        self._grouped_at: dict[str, float] = {}
        self._on_hosts: dict[str, tuple[Record, set[str]]] = {}

    def review(self, job: JobSummary, record: Record, now: float, at: datetime) -> bool:
        """Send whatever is due, and say whether the record has changed."""
        incident = record.incident
        before = incident.paged_at, incident.held, incident.deliveries
        if record.is_open:
            self._review_open(job, record, now, at)
        else:
            for memory in (self._due_since, self._grouped_at, self._on_hosts):
                memory.pop(incident.id, None)
            for name, told in record.told.items():
                if not told.resolved and name in self._routes:
                    told.resolved = True
                    self._send(name, "resolved", "resolved", job, incident, at)
        return before != (incident.paged_at, incident.held, incident.deliveries)

    def resume(self, job: JobSummary, record: Record, at: datetime) -> None:
        """Carry on with an open incident after a restart."""
        self._neighbours(record)
        for name, told in list(record.told.items()):
            if told.shadow and not self._settings.shadow:
                del record.told[name]
            elif name in self._routes and self._outbox.lanes[name].receiver.repeat_s:
                if not self._settings.shadow:
                    message = Message.of(name, "updated", "repeat", job, record.incident, at)
                    self._outbox.keep_repeating(message)

    def forget(self, job_id: str) -> None:
        self._page_times.pop(job_id, None)

    def _review_open(self, job: JobSummary, record: Record, now: float, at: datetime) -> None:
        incident = record.incident
        silences = [s for s in self._silences.current(at) if s.covers(job, incident)]
        if record.is_page and incident.paged_at is None:
            is_flapping = self._is_flapping(job, incident, now)
            incident.held = "silenced" if silences else "flapping" if is_flapping else None
            if incident.held is None:
                incident.paged_at = at
                self._page_times[job.id].append(now)
        if incident.held == "flapping":
            return
        neighbours = self._neighbours(record)
        is_costly = incident.wasted_rank_hours >= self._settings.operator_rank_hours
        chosen = choose_receivers(self._routes, job, incident, is_costly or bool(neighbours))
        for name, route in self._routes.items():
            to_operators = route.audience == "operators"
            if name not in chosen and name not in record.told:
                continue
            if any(silence.user is None or not to_operators for silence in silences):
                continue
            if not to_operators:
                self._tell(name, job, record, incident, now, at)
            elif name in record.told or not self._is_grouped(name, record, neighbours, now):
                related = sorted({other.incident.job_id for other in neighbours})
                grouped = incident.model_copy(update={"related_jobs": related})
                self._tell(name, job, record, grouped, now, at)
                incident.deliveries = grouped.deliveries

    def _tell(
        self,
        name: str,
        job: JobSummary,
        record: Record,
        incident: Incident,
        now: float,
        at: datetime,
    ) -> None:
        news = f"{gist(incident)} {len(incident.related_jobs)}"
        told = record.told.get(name)
        if told is None or told.severity != incident.severity:
            record.told[name] = Told(
                severity=incident.severity,
                gist=news,
                updates=told.updates if told else 0,
                shadow=self._settings.shadow,
            )
            self._send(name, "firing", incident.severity, job, incident, at)
        elif incident.acknowledged_at:
            if not told.acknowledged:
                told.acknowledged = True
                self._send(name, "acknowledged", "acknowledged", job, incident, at)
        elif told.gist != news and now - told.at >= _UPDATE_GAP_S * 2 ** min(told.updates, 9):
            told.gist, told.at = news, now
            told.updates += 1
            self._send(name, "updated", f"updated-{told.updates}", job, incident, at)

    def _send(
        self,
        name: str,
        event: Event,
        suffix: str,
        job: JobSummary,
        incident: Incident,
        at: datetime,
    ) -> None:
        if event not in self._outbox.lanes[name].receiver.events:
            return
        if self._settings.shadow:
            _log.info("shadow mode: %s of %s would go to %s", event, incident.id, name)
            note_delivery(incident, Delivery(receiver=name, event=event, state="shadow"))
            self._outbox.lanes[name].outcomes["shadow"] += 1
            return
        note_delivery(incident, Delivery(receiver=name, event=event, state="pending"))
        self._outbox.add(Message.of(name, event, suffix, job, incident, at))

    def _is_flapping(self, job: JobSummary, incident: Incident, now: float) -> bool:
        """After a few pages, a stall has to last, and each longer than the one before."""
        times = self._page_times[job.id]
        while times and now - times[0] > _FLAP_WINDOW_S:
            times.popleft()
        if len(times) < _FREE_PAGES or job.state == "failed":
            return False
        due_since = self._due_since.setdefault(incident.id, now)
        return now - due_since < _FLAP_HOLD_S * 2 ** min(len(times) - _FREE_PAGES, 2)

    def _neighbours(self, record: Record) -> list[Record]:
        """The open pages of other jobs that blame one of the same hosts."""
        incident = record.incident
        hosts = set(incident.hosts)
        if not record.is_page or incident.kind in PROGRAM_KINDS or len(hosts) > _HOSTS_GROUPED:
            self._on_hosts.pop(incident.id, None)
            return []
        self._on_hosts[incident.id] = record, hosts
        return [
            other
            for other, theirs in self._on_hosts.values()
            if other.incident.job_id != incident.job_id and not hosts.isdisjoint(theirs)
        ]

    def _is_grouped(self, name: str, record: Record, neighbours: list[Record], now: float) -> bool:
        if any(name in other.told for other in neighbours):
            self._grouped_at[record.incident.id] = now
        return now - self._grouped_at.get(record.incident.id, float("-inf")) < _REGROUP_S
