"""Compares each incident with what its receivers were told, and sends the difference."""

import logging
import shlex
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from datetime import datetime

from stallwatch_server.config.settings import Settings
from stallwatch_server.diagnosis.model import CONTACT
from stallwatch_server.document.model import Delivery, Event, Incident, JobSummary
from stallwatch_server.incidents.book import Record, Told, gist
from stallwatch_server.paging.hosts import HostIndex
from stallwatch_server.paging.outages import Outages
from stallwatch_server.paging.outbox import Outbox
from stallwatch_server.paging.receiver import Message
from stallwatch_server.paging.routing import choose_receivers
from stallwatch_server.paging.silences import Silences

_log = logging.getLogger(__name__)

_FREE_PAGES = 3
"""A job that has paged this often within the window is flapping."""
_FLAP_WINDOW_S = 3600.0
_FLAP_HOLD_S = 300.0
_UPDATE_GAP_S = 5.0
_REGROUP_S = 60.0
"""When a node comes back its jobs recover one by one, and the last must not page for itself."""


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
    def __init__(
        self,
        settings: Settings,
        outbox: Outbox,
        silences: Silences,
        silent_with: Callable[[str], list[JobSummary]],
    ) -> None:
        """``silent_with`` gives the jobs that fell silent together with the job of that id."""
        self._silent_with = silent_with
        self._outages = Outages()
        self._settings = settings
        self._routes = settings.all_receivers
        self._outbox = outbox
        self._silences = silences
        self._page_times: dict[tuple[str, bool], deque[float]] = defaultdict(deque)
        self._due_since: dict[str, float] = {}
        self._grouped_at: dict[str, float] = {}
        self._blame = HostIndex()

    def review(self, job: JobSummary, record: Record, now: float, at: datetime) -> bool:
        """Send whatever is due, and say whether the record has changed."""
        incident = record.incident
        before = incident.paged_at, incident.held, incident.deliveries
        if record.is_open:
            self._review_open(job, record, now, at)
        else:
            self._forget_incident(incident.id)
            for name, told in record.told.items():
                if not told.resolved and name in self._routes:
                    told.resolved = True
                    self._send(name, "resolved", "resolved", job, incident, at)
        return before != (incident.paged_at, incident.held, incident.deliveries)

    def resume(self, job: JobSummary, record: Record, at: datetime) -> None:
        """Carry on with an open incident after a restart."""
        self._blame.neighbours(record)
        if self._settings.shadow:
            return
        for name, told in list(record.told.items()):
            if told.shadow:
                del record.told[name]
                continue
            if name in self._routes and CONTACT in record.topics and record.is_page:
                self._outages.note_paged(name, self._addressee(name, job), record)
            if name in self._routes and self._outbox.lanes[name].receiver.repeat_s:
                message = Message.of(name, "updated", "repeat", job, record.incident, at)
                self._outbox.keep_repeating(message)

    def forget(self, job_id: str, incident_ids: Iterable[str]) -> None:
        for incident_id in incident_ids:
            self._forget_incident(incident_id)
        for is_proven in (True, False):
            self._page_times.pop((job_id, is_proven), None)

    def _forget_incident(self, incident_id: str) -> None:
        self._due_since.pop(incident_id, None)
        self._grouped_at.pop(incident_id, None)
        self._blame.remove(incident_id)

    def _recent_pages(self, incident: Incident) -> deque[float]:
        """Counted apart, so that pauses which came and went do not hold back a deadlock."""
        return self._page_times[incident.job_id, incident.certainty == "proven"]

    def _review_open(self, job: JobSummary, record: Record, now: float, at: datetime) -> None:
        incident = record.incident
        silences = [s for s in self._silences.current(at) if s.covers(job, incident)]
        if record.is_page and incident.paged_at is None:
            is_flapping = self._is_flapping(job, incident, now)
            incident.held = "silenced" if silences else "flapping" if is_flapping else None
            if incident.held is None:
                incident.paged_at = at
                self._recent_pages(incident).append(now)
        if incident.held == "flapping":
            return
        neighbours = self._blame.neighbours(record)
        is_costly = incident.wasted_rank_hours >= self._settings.operator_rank_hours
        chosen = choose_receivers(self._routes, job, incident, is_costly or bool(neighbours))
        for name, route in self._routes.items():
            to_operators = route.audience == "operators"
            if name not in chosen and name not in record.told:
                continue
            if any(silence.user is None or not to_operators for silence in silences):
                continue
            if CONTACT in record.topics and record.is_page:
                self._tell_of_outage(name, job, record, now, at)
            elif not to_operators:
                self._tell(name, job, record, incident, now, at)
            elif name in record.told or not self._is_grouped(name, record, neighbours, now):
                related = sorted({other.incident.job_id for other in neighbours})
                grouped = incident.model_copy(update={"related_jobs": related})
                self._tell(name, job, record, grouped, now, at)
                incident.deliveries = grouped.deliveries

    def _addressee(self, name: str, job: JobSummary) -> str | None:
        is_personal = self._outbox.lanes[name].receiver.is_personal
        return job.user if is_personal or self._routes[name].audience == "owner" else None

    def _tell_of_outage(
        self, name: str, job: JobSummary, record: Record, now: float, at: datetime
    ) -> None:
        incident, user, told = record.incident, self._addressee(name, job), record.told.get(name)
        if told is None or told.severity != "page":
            if self._outages.is_covered(name, user, record, now):
                return
            self._outages.note_paged(name, user, record)
            route = {name: self._routes[name]}
            others = (each for each in self._silent_with(job.id) if user in (None, each.user))
            related = sorted(o.id for o in others if choose_receivers(route, o, incident, True))
            incident = incident.model_copy(update={"related_jobs": related})
        self._tell(name, job, record, incident, now, at)
        record.incident.deliveries = incident.deliveries

    def _tell(
        self,
        name: str,
        job: JobSummary,
        record: Record,
        incident: Incident,
        now: float,
        at: datetime,
    ) -> None:
        news = f"{gist(incident)} {0 if CONTACT in record.topics else len(incident.related_jobs)}"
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
        times = self._recent_pages(incident)
        while times and now - times[0] > _FLAP_WINDOW_S:
            times.popleft()
        if len(times) < _FREE_PAGES or job.state == "failed":
            return False
        due_since = self._due_since.setdefault(incident.id, now)
        return now - due_since < _FLAP_HOLD_S * 2.0 ** min(len(times) - _FREE_PAGES, 2)

    def _is_grouped(self, name: str, record: Record, neighbours: list[Record], now: float) -> bool:
        if any(name in other.told for other in neighbours):
            self._grouped_at[record.incident.id] = now
        return now - self._grouped_at.get(record.incident.id, float("-inf")) < _REGROUP_S
