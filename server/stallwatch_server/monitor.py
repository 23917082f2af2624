"""The jobs in memory, and the path of each from report to diagnosis to page."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from stallwatch_agent.wire.report import Reply, Report
from stallwatch_server.access import proven_user
from stallwatch_server.diagnosis.model import STALL, Diagnosis, Job, Options
from stallwatch_server.diagnosis.verdict import diagnose
from stallwatch_server.document import Delivery
from stallwatch_server.errors import Refusal, SetupError
from stallwatch_server.headlines import headline
from stallwatch_server.incidents import Record
from stallwatch_server.paging.outbox import Outbox
from stallwatch_server.paging.pager import Pager, note_delivery, point_to
from stallwatch_server.paging.receiver import Message, make_receivers
from stallwatch_server.paging.silences import Silence, Silences
from stallwatch_server.rates import RateLimit
from stallwatch_server.settings import Settings
from stallwatch_server.store import rows, schema
from stallwatch_server.store.database import Database
from stallwatch_server.store.journal import Journal, Unavailable
from stallwatch_server.watched import WatchedJob

_log = logging.getLogger(__name__)

_SHORTEST_INTERVAL_S, _LONGEST_INTERVAL_S = 2.0, 30.0
_HEALTHY_REPORTS_PER_S = 200
_CHEAP_S = 0.02
_SAVE_EVERY_S = 60.0
_LONGEST_DOUBT_S = 60.0


class Monitor:
    def __init__(
        self,
        settings: Settings,
        *,
        is_central: bool = True,
        diagnose: Callable[[Job, float, Options], Diagnosis] = diagnose,
    ) -> None:
        self.settings = settings
        self.jobs: dict[str, WatchedJob] = {}
        database = settings.database.get_secret_value() if settings.database else None
        self.journal = Journal(Database(database, settings.data_dir))
        self.outbox = Outbox(make_receivers(settings), self.journal, self._note_outcome)
        self.silences = Silences(self.journal)
        self.counts: Counter[str] = Counter()
        self.diagnosis_s = 0.0
        self.lag_s = 0.0
        self.interval_s = _SHORTEST_INTERVAL_S
        self.is_central = is_central
        self._diagnose = diagnose
        self._pager = Pager(settings, self.outbox, self.silences)
        self._report_rate = RateLimit("reports")

    def restore(self, snapshot: rows.Snapshot) -> None:
        for stored in snapshot.jobs:
            self._adopt(stored)
        for body in snapshot.silences:
            self.silences.add(Silence.model_validate_json(body))
        for body in snapshot.messages:
            self.outbox.add(Message.model_validate_json(body))

    async def claim(self, job_id: str, owner: str) -> WatchedJob:
        """The job of that id, made if need be. Raises ``Refusal`` if it is another's."""
        job = await self._find_or_make(job_id, owner)
        if job_id not in self.jobs:
            self._admit(job)
        return job

    async def receive(self, job_id: str, owner: str, report: Report, size: int) -> Reply:
        job = await self._find_or_make(job_id, owner)
        limits, now = self.settings.limits, time.monotonic()
        try:
            self._report_rate.spend(job_id, limits.reports_per_node_second * (job.nodes + 1), now)
            is_new = job.take(report, size, limits, now)
        except Refusal:
            job.deaf_at = now
            raise
        if job_id not in self.jobs:
            self._admit(job)
        self.counts["accepted" if is_new else "overtaken"] += 1
        is_final = report.last or report.ending is not None
        if is_final and job.has_news:
            await self._await_diagnosis(job)
        order = job.order
        if is_final or order:
            await self.journal.flushed(1.0)
        return Reply(interval_s=self.interval_s, end=order)

    def examine(self, job: WatchedJob, now: float) -> None:
        """Diagnose one job and act on it. A fault here touches no other job."""
        began = time.perf_counter()
        job.has_news, job.diagnosed_at = False, now
        try:
            self._examine(job, now, datetime.now(UTC))
            job.failure = None
        except Exception as error:
            self.counts["diagnosis_errors"] += 1
            if job.failure != type(error).__name__:
                _log.exception("diagnosing %s failed", job.id)
            job.failure, job.order = type(error).__name__, None
        job.cost_s = time.perf_counter() - began
        self.diagnosis_s += job.cost_s
        self.counts["diagnoses"] += 1
        job.diagnosed.set()
        job.diagnosed.clear()

    def review(self, job: WatchedJob, changed: list[Record], now: float) -> None:
        """Page for what is due, and store the incidents together with their messages."""
        at = datetime.now(UTC)
        changed_ids = {record.incident.id for record in changed}
        resolved = [record for record in changed if not record.is_open]
        for record in resolved + job.book.open_records():
            incident = record.incident
            if incident.url is None and self.settings.public_url:
                point_to(incident, self.settings.public_url.rstrip("/"), self.is_central)
            if self._pager.review(job.summary, record, now, at) or incident.id in changed_ids:
                self._save_record(job, record)

    def tidy(self, now: float) -> None:
        """Let go of jobs that are over or silent, and tell the rest how often to report."""
        for job in list(self.jobs.values()):
            needs_a_look = not job.is_over or (
                job.diagnosis.state == "failed" and any(r.is_page for r in job.book.open_records())
            )
            patience = self.settings.forget_after if needs_a_look else self.settings.linger
            if self.is_central and now - job.heard_at > patience:
                self._release(job, now)
        nodes = sum(job.nodes for job in self.jobs.values() if not job.is_over)
        wanted = nodes / _HEALTHY_REPORTS_PER_S + 2 * self.lag_s
        self.interval_s = float(round(min(max(wanted, _SHORTEST_INTERVAL_S), _LONGEST_INTERVAL_S)))

    def _examine(self, job: WatchedJob, now: float, at: datetime) -> None:
        view = job.current_view()
        if view is None:
            self.review(job, [], now)
            return
        diagnosis = self._diagnose(view, now, self.settings.options.chosen_by(view.info.options))
        if self._is_in_doubt(job, view, diagnosis, now):
            diagnosis = dataclasses.replace(job.diagnosis, findings=(), conclusive=False)
        has_turned = job.view is None or diagnosis.state != job.diagnosis.state
        job.conclude(view, diagnosis)
        changed = job.book.update(view, diagnosis, now, at)
        for record in changed:
            if record.is_page:
                incident = record.incident.model_dump(exclude={"ranks", "waiting", "evidence"})
                _log.info("%s", headline(job.summary.model_dump(), incident))
        if now - job.saved_at > _SAVE_EVERY_S:
            changed += job.book.open_records()
        if has_turned or changed or now - job.saved_at > _SAVE_EVERY_S:
            self._save_job(job, now)
        self.review(job, changed, now)
        job.order = job.decide_order()

    def _is_in_doubt(self, job: WatchedJob, view: Job, diagnosis: Diagnosis, now: float) -> bool:
        """After the server was deaf, a stall is believed once every node has had time to speak."""
        is_unproven = any(f.topic == STALL and f.certainty != "proven" for f in diagnosis.findings)
        if not is_unproven or not any(
            not node.closed
            and node.seen_at < job.deaf_at
            and now < job.deaf_at + node.interval_s + 3
            for node in view.nodes
        ):
            job.doubted_since = None
            return False
        if job.doubted_since is None:
            job.doubted_since = now
        return now - job.doubted_since < _LONGEST_DOUBT_S

    async def _await_diagnosis(self, job: WatchedJob) -> None:
        if job.cost_s < _CHEAP_S and job.nodes <= 32:
            self.examine(job, time.monotonic())
            return
        # The many nodes of a large job end together, and share the next pass.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(3):
                await job.diagnosed.wait()

    async def _find_or_make(self, job_id: str, owner: str) -> WatchedJob:
        stored = None
        if job_id not in self.jobs and not self.journal.fault:
            with contextlib.suppress(Unavailable):
                stored = await self.journal.query(partial(rows.load_job, job_id=job_id), 1.0)
        job = self.jobs.get(job_id)
        holder = job or stored
        if holder and holder.owner != owner:
            raise Refusal(403, f"the job id {job_id} belongs to someone else: choose another")
        if job:
            return job
        self._check_room(owner)
        if stored:
            return self._adopt(stored)
        return WatchedJob.new(job_id, owner, time.monotonic(), datetime.now(UTC))

    def _check_room(self, owner: str) -> None:
        limits, now = self.settings.limits, time.monotonic()
        rooms = [(list(self.jobs.values()), limits.jobs, "jobs")]
        if proven_user(owner):
            own = [job for job in self.jobs.values() if job.owner == owner]
            rooms.insert(0, (own, limits.jobs_per_user, "jobs_per_user"))
        for jobs, limit, name in rooms:
            if len(jobs) < limit:
                continue
            # A sweep of short jobs must not keep a running one out.
            if not any(job.is_over and self._release(job, now) for job in jobs):
                reason = f"{limit} jobs are being watched already (limits.{name})"
                raise Refusal(429, reason, {"Retry-After": "30"})
            return

    def _admit(self, job: WatchedJob) -> None:
        self.jobs[job.id] = job
        self._save_job(job, time.monotonic())

    def _adopt(self, stored: rows.StoredJob) -> WatchedJob:
        summary = stored.document.job
        job = self.jobs.get(summary.id)
        if job is None:
            if summary.state not in ("finished", "failed"):
                summary.state = "unknown"
            job = WatchedJob(stored.owner, summary, time.monotonic())
            self._admit(job)
        if job.owner == stored.owner:
            job.book.adopt(stored.records)
            for record in job.book.open_records():
                self._pager.resume(job.summary, record, datetime.now(UTC))
        return job

    def _release(self, job: WatchedJob, now: float) -> bool:
        """Resolve what is open, and move the job to the database once that has been delivered."""
        at = datetime.now(UTC)
        still_open = job.book.open_records()
        for record in still_open:
            job.book.resolve(record, "ended" if job.is_over else "lost", at)
        self.review(job, still_open, now)
        job.is_leaving = True
        if any(message.job["id"] == job.id for message, _ in self.outbox.waiting()):
            return False
        final = job.document()
        if not job.is_over:
            final.job.state = "unknown"
        self.journal.put(schema.jobs, job.id, rows.job_row(job.owner, final.job, at, final))
        self._pager.forget(job.id)
        del self.jobs[job.id]
        return True

    def _save_job(self, job: WatchedJob, now: float) -> None:
        job.saved_at = now
        row = rows.job_row(job.owner, job.summary, datetime.now(UTC))
        self.journal.put(schema.jobs, job.id, row)

    def _save_record(self, job: WatchedJob, record: Record) -> None:
        row = rows.incident_row(job.owner, job.summary, record)
        self.journal.put(schema.incidents, record.incident.id, row)

    def _note_outcome(self, message: Message, delivery: Delivery) -> None:
        job = self.jobs.get(message.job["id"])
        record = job.book.records.get(message.incident["id"]) if job else None
        if job and record:
            note_delivery(record.incident, delivery)
            self._save_record(job, record)
