"""The jobs in memory, and the path of each from report to diagnosis to page."""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter
from concurrent.futures import Executor
from functools import partial

from stallwatch_agent.wire.report import Reply, Report
from stallwatch_server.auth.access import SHARED, proven_user
from stallwatch_server.auth.rates import RateLimit
from stallwatch_server.config.clock import utc_now
from stallwatch_server.config.errors import Refusal
from stallwatch_server.config.settings import Settings
from stallwatch_server.diagnosis.engine import diagnose
from stallwatch_server.diagnosis.model import Diagnosis, Hearing, Job
from stallwatch_server.document.headlines import headline
from stallwatch_server.document.model import Delivery, JobSummary
from stallwatch_server.incidents.book import Record
from stallwatch_server.monitor.diagnosis_run import Diagnose, Examination
from stallwatch_server.monitor.gc_freeze import Respite
from stallwatch_server.monitor.watched import WatchedJob
from stallwatch_server.paging.outages import TOGETHER_S
from stallwatch_server.paging.outbox import Outbox
from stallwatch_server.paging.pager import Pager, note_delivery, point_to
from stallwatch_server.paging.receiver import Message, make_receivers
from stallwatch_server.paging.silences import Silences
from stallwatch_server.store import rows
from stallwatch_server.store.journal import Journal, Unavailable

_log = logging.getLogger(__name__)

_SHORTEST_INTERVAL_S, _LONGEST_INTERVAL_S = 2.0, 30.0
_LONGEST_WAITING_INTERVAL_S = 300.0
"""Nodes whose ranks wait report five times as often as asked, which could drown their news."""
_HEALTHY_REPORTS_PER_S = 200
_CHEAP_S = 0.02
_SAVE_EVERY_S = 60.0
_LATE_S = 3.0
_PAGE_GOES_FIRST_S = 1.0


def _taken(job_id: str) -> Refusal:
    return Refusal(403, f"the job id {job_id} belongs to someone else: choose another")


class Monitor:
    def __init__(
        self,
        settings: Settings,
        journal: Journal,
        *,
        is_central: bool = True,
        diagnose: Diagnose = diagnose,
    ) -> None:
        self.settings = settings
        self.jobs: dict[str, WatchedJob] = {}
        self.journal = journal
        self.outbox = Outbox(make_receivers(settings), self.journal, self._note_outcome)
        self.silences = Silences(self.journal)
        self.counts: Counter[str] = Counter()
        self.diagnosis_s = 0.0
        self.lag_s = 0.0
        self.queued_s = 0.0
        """The longest that a report has waited for its turn, since the lag was last measured."""
        self.interval_s = self._waiting_interval_s = _SHORTEST_INTERVAL_S
        self.is_central = is_central
        self._diagnose = diagnose
        self._all_audits_s = 0.0
        self._pager = Pager(settings, self.outbox, self.silences, self._silent_with)
        self._report_rate = RateLimit("reports")
        self._lookup_rate = RateLimit("new jobs")
        self._hearing = Hearing()
        self._next_report_due_at = -math.inf
        self._storing: set[asyncio.Task[None]] = set()
        self._respite = Respite()
        self._lookups: dict[tuple[str, str], asyncio.Task[bool]] = {}

    def adopt(self, stored: rows.StoredJob) -> None:
        """Carry on with a stored job. What is known of it in memory is newer."""
        summary = stored.document.job
        job = self.jobs.get(summary.id)
        if job and job.owner != stored.owner:
            self.let_go(job.id)  # Its id was claimed while the database was away.
            return
        if job is None:
            if summary.state not in ("finished", "failed"):
                summary.state = "unknown"
            job = self.jobs[summary.id] = WatchedJob(stored.owner, summary, time.monotonic())
        job.restore(stored.document)
        self._save_job(job, time.monotonic())
        known = set(job.book.records)
        job.book.adopt(stored.records)
        for record in job.book.records.values():
            if record.incident.id in known:
                self._save_record(job, record)
            elif record.is_open:
                self._pager.resume(job.summary, record, utc_now())
        for message in map(Message.model_validate_json, stored.messages):
            if message.incident.id not in known:
                self.outbox.add(message)

    def let_go(self, job_id: str) -> None:
        """Drop a job that is not this server's, and tell nobody."""
        job = self.jobs.pop(job_id)
        self._pager.forget(job_id, job.book.records)
        self.outbox.withdraw(job.book.records)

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
            job.deaf_at = job.missed_at = now
            raise
        since = self._hearing.since if now <= self._next_report_due_at else now
        self._hearing = Hearing(now, since)
        self._next_report_due_at = max(self._next_report_due_at, now + report.interval_s + _LATE_S)
        if job_id not in self.jobs:
            self._admit(job)
        self.counts["accepted" if is_new else "overtaken"] += 1
        if job.is_large and report.ledgers:
            self._respite.grant(now)
        is_final = report.last or report.ending is not None
        if is_final and job.pacing.has_news:
            await self._await_diagnosis(job)
        order = job.order
        if is_final or order:
            await self.journal.flushed(1.0)
        interval_s = self._waiting_interval_s if report.ledgers else self.interval_s
        return Reply(interval_s=interval_s, end=order)

    def examine(self, job: WatchedJob, now: float) -> None:
        """Diagnose one job and act on it."""
        examination = Examination(job, now, self._all_audits_s, self.lag_s, self._hearing)
        examination.run(self._diagnose, self.settings.options)
        self._finish(examination)

    async def examine_aside(self, job: WatchedJob, threads: Executor) -> None:
        """The same, while reports are heard and other jobs are paged for."""
        examination = Examination(
            job, time.monotonic(), self._all_audits_s, self.lag_s, self._hearing
        )
        run = partial(examination.run, self._diagnose, self.settings.options)
        await asyncio.wrap_future(threads.submit(run))
        if self.jobs.get(job.id) is job and not job.is_leaving:
            self._finish(examination)
        if job.is_large:
            job.pacing.note_duration(time.monotonic() - examination.now, examination.spent_s)

    def review(self, job: WatchedJob, changed: list[Record], now: float) -> None:
        """Page for what is due, and store the incidents together with their messages."""
        at = utc_now()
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
        live = [job for job in self.jobs.values() if not job.is_over]
        self._all_audits_s = sum(job.audit.cost_s for job in live)
        nodes = sum(job.nodes for job in live)
        wanted = round(max(nodes / _HEALTHY_REPORTS_PER_S + 2 * self.lag_s, _SHORTEST_INTERVAL_S))
        self.interval_s = float(min(wanted, _LONGEST_INTERVAL_S))
        self._waiting_interval_s = float(min(wanted, _LONGEST_WAITING_INTERVAL_S))

    def _finish(self, examination: Examination) -> None:
        job = examination.job
        if examination.error is None:
            with examination.step():
                if view := examination.view:
                    self._act(job, view, examination.verdict(view), examination.now)
                else:
                    self.review(job, [], examination.now)
        failure = type(examination.error).__name__ if examination.error else None
        if failure:
            self.counts["diagnosis_errors"] += 1
            job.order = None
            if job.failure != failure:
                _log.error("diagnosing %s failed", job.id, exc_info=examination.error)
        job.failure, job.pacing.cost_s = failure, examination.cost_s
        self.diagnosis_s += examination.spent_s
        self.counts["diagnoses"] += 1
        job.diagnosed_as_of = examination.now
        job.diagnosed.set()
        job.diagnosed.clear()

    def _act(self, job: WatchedJob, view: Job, diagnosis: Diagnosis, now: float) -> None:
        before = job.view and (job.diagnosis.state, job.view.attempt)
        has_turned = before != (diagnosis.state, view.attempt)
        has_news = has_turned or (job.view is not None and view.nodes != job.view.nodes)
        job.conclude(view, diagnosis)
        changed = job.book.update(view, diagnosis, now, utc_now())
        for record in changed:
            if record.is_page:
                _log.info("%s", headline(job.summary, record.incident))
        has_paged = any(record.is_page and record.is_open for record in changed)
        if now - job.saved_at > _SAVE_EVERY_S:
            changed += job.book.open_records()
        if has_turned or changed or now - job.saved_at > _SAVE_EVERY_S:
            self._save_job(job, now)
        self.review(job, changed, now)
        has_ended = has_news and (job.is_over or diagnosis.state == "unknown")
        job.has_unstored_evidence |= has_paged or has_ended
        self.store_evidence(job)
        job.order = job.decide_order(self.settings.options, now)

    def store_evidence(self, job: WatchedJob, at_once: bool = False) -> None:
        """Store the job's whole document, if it has changed in a way that must not be lost."""
        if not self.is_central:  # Its `run` saves it.
            job.has_unstored_evidence = False
        elif (at_once and job.is_being_stored) or job.has_unstored_evidence:
            if at_once or not job.is_large:
                job.has_unstored_evidence = False
                ranks = map(rows.encode_ranks, job.rank_rows())
                row = rows.document_row(job.owner, job.with_evidence(is_final=True), ranks)
                self.journal.put("documents", job.id, row)
            elif not job.is_being_stored:
                job.is_being_stored = True
                self._storing.add(task := asyncio.create_task(self._store_aside(job)))
                task.add_done_callback(self._storing.discard)

    async def _store_aside(self, job: WatchedJob) -> None:
        try:
            await asyncio.sleep(_PAGE_GOES_FIRST_S)
            began, job.has_unstored_evidence = time.monotonic(), False
            document, ranks = job.with_evidence(is_final=True), []
            for piece in job.rank_rows():
                ranks.append(rows.encode_ranks(piece))
                await asyncio.sleep(0)
            self.journal.put("documents", job.id, rows.document_row(job.owner, document, ranks))
            await asyncio.sleep(3 * (time.monotonic() - began))
        finally:
            job.is_being_stored = False

    def _silent_with(self, job_id: str) -> list[JobSummary]:
        """The other jobs that were last heard at about the same time."""
        heard_at = self.jobs[job_id].heard_at
        return [
            job.summary
            for job in self.jobs.values()
            if job.view and job.diagnosis.state == "unknown" and job.id != job_id
            if abs(job.heard_at - heard_at) < TOGETHER_S
        ]

    async def _await_diagnosis(self, job: WatchedJob) -> None:
        is_small = job.pacing.cost_s < _CHEAP_S and job.nodes <= 32
        if is_small and not (job.is_costly or job.is_examined):
            self.examine(job, time.monotonic())
            return
        # The many nodes of a large job end together, and share the next pass.
        heard_at = job.heard_at
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(3):
                while job.diagnosed_as_of < heard_at:
                    await job.diagnosed.wait()

    async def _find_or_make(self, job_id: str, owner: str) -> WatchedJob:
        is_confirmed = True
        if job_id not in self.jobs:
            self._check_room(owner)
            # All nodes of a new job report at once, and share one question to the database.
            key = job_id, owner
            if key not in self._lookups:
                limit = self.settings.limits.requests_per_second
                self._lookup_rate.spend(owner, limit, time.monotonic())
                self._lookups[key] = asyncio.create_task(self._look_up(job_id, owner))
            is_confirmed = await asyncio.shield(self._lookups[key])
        job = self.jobs.get(job_id)
        if job is None:
            self._check_room(owner)
            job = WatchedJob.new(job_id, owner, time.monotonic(), utc_now())
            job.is_confirmed = is_confirmed
        elif not self._is_theirs(job.owner, job.user, owner):
            raise _taken(job_id)
        return job

    async def _look_up(self, job_id: str, owner: str) -> bool:
        """Adopt the job if it is stored, and say whether the database has answered."""
        try:
            stored = await self.journal.take_job(job_id, owner)
        except Unavailable:
            return False
        finally:
            del self._lookups[job_id, owner]
        if stored and not self._is_theirs(stored.owner, stored.document.job.user, owner):
            raise _taken(job_id)
        if stored:
            self.adopt(stored)
        return True

    def _is_theirs(self, holder: str, user: str, owner: str) -> bool:
        """Without tokens, a job that an administrator has reported is also that of its user."""
        is_named = holder == SHARED and not self.settings.is_guarded and user == proven_user(owner)
        return holder == owner or is_named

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

    def _release(self, job: WatchedJob, now: float) -> bool:
        """Resolve what is open, and move the job to the database once that has been delivered."""
        if job.pacing.has_news or job.is_examined:
            return False
        at = utc_now()
        still_open = job.book.open_records()
        for record in still_open:
            job.book.resolve(record, "ended" if job.is_over else "lost", at)
        self.review(job, still_open, now)
        job.is_leaving = True
        self.store_evidence(job)
        if job.is_being_stored or self.outbox.holds(job.book.records):
            return False
        summary = (
            job.summary if job.is_over else job.summary.model_copy(update={"state": "unknown"})
        )
        self.journal.put("jobs", job.id, rows.job_row(job.owner, summary, at, is_in_memory=False))
        self._pager.forget(job.id, job.book.records)
        del self.jobs[job.id]
        return True

    def _save_job(self, job: WatchedJob, now: float) -> None:
        job.saved_at = now
        row = rows.job_row(job.owner, job.summary, utc_now())
        self.journal.put("jobs", job.id, row)

    def _save_record(self, job: WatchedJob, record: Record) -> None:
        row = rows.incident_row(job.owner, job.summary, record)
        self.journal.put("incidents", record.incident.id, row)

    def _note_outcome(self, message: Message, delivery: Delivery) -> None:
        job = self.jobs.get(message.job.id)
        record = job.book.records.get(message.incident.id) if job else None
        if job and record:
            note_delivery(record.incident, delivery)
            self._save_record(job, record)
