"""Acts on a diagnosis: updates the job's incidents, pages, stores, and orders its end."""

import asyncio
import logging
import re
import shlex
from collections.abc import Callable
from functools import partial

from stallwatch_agent.wire.report import EndOrder, JobOptions
from stallwatch_server.config.settings import ServerSettings
from stallwatch_server.diagnosis.model import Diagnosis, Job, Options
from stallwatch_server.diagnosis.policy.orders import end_order
from stallwatch_server.document.headlines import headline
from stallwatch_server.document.model import Delivery, JobSummary
from stallwatch_server.incidents.record import IncidentRecord
from stallwatch_server.incidents.tracker import ended_by
from stallwatch_server.monitor.documents import brief_document, rank_rows
from stallwatch_server.monitor.job import WatchedJob
from stallwatch_server.monitor.verdicts import Verdict
from stallwatch_server.paging.message import PageMessage
from stallwatch_server.paging.outages import TOGETHER_S
from stallwatch_server.paging.outbox import Outbox
from stallwatch_server.paging.pager import Pager
from stallwatch_server.paging.registry import make_receivers
from stallwatch_server.paging.silences import Silences
from stallwatch_server.store import rows
from stallwatch_server.store.base import Store

_log = logging.getLogger(__name__)

_SAVE_EVERY_S = 60.0
_PAGE_GOES_FIRST_S = 1.0
_STORED_AGAIN_AFTER_S = 5.0
_FIGURES = re.compile(r"[0-9][0-9.,-]*( s\b| min\b| h\b)?")


class Responder:
    def __init__(
        self, settings: ServerSettings, store: Store, jobs: dict[str, WatchedJob], is_central: bool
    ) -> None:
        chosen = settings.model_dump(include=set(JobOptions.__struct_fields__))
        self.defaults = Options().chosen_by(JobOptions(**chosen))
        self.outbox = Outbox(make_receivers(settings), store, self._note_outcome)
        self.silences = Silences(store)
        self.pager = Pager(settings, self.outbox, self.silences, self._silent_with)
        self.storing: dict[str, asyncio.Task[None]] = {}
        """By job, the large documents that are being encoded."""
        self._public_url = (settings.public_url or "").rstrip("/")
        self._store = store
        self._jobs = jobs
        self._is_central = is_central

    def act(self, job: WatchedJob, verdicts: list[Verdict], now: float) -> None:
        view, diagnosis = verdicts[0]
        before = job.view and (job.diagnosis.state, job.view.attempt)
        has_turned = before != (diagnosis.state, view.attempt)
        has_news = has_turned or (job.view is not None and view.nodes != job.view.nodes)
        if has_turned:
            _log.debug("%s is %s, in attempt %d", job.id, diagnosis.state, view.attempt)
        reasons = _log.isEnabledFor(logging.DEBUG) and _why_no_page(diagnosis)
        if reasons and _FIGURES.sub("", reasons) != _FIGURES.sub("", _why_no_page(job.diagnosis)):
            _log.debug("%s does not page: %s", job.id, reasons)
        job.conclude(verdicts)
        tracks = {each.view.track for each in verdicts}
        changed = job.incidents.update_the_unseen(tracks, view, diagnosis, now)
        changed += [record for each in verdicts for record in job.incidents.update(*each, now)]
        job.keep_accounts(now)
        for record in changed:
            level = logging.INFO if record.is_page else logging.DEBUG
            _log.log(level, "%s", headline(job.summary, record.incident))
        has_paged = any(record.is_page and record.is_open for record in changed)
        is_stale = now - job.saved_at > _SAVE_EVERY_S
        if has_turned or changed or is_stale or (has_news and job.is_over):
            self.save_job(job, now)
        self.review(job, changed + job.incidents.open_records() * is_stale, now)
        has_ended = has_news and (job.is_over or diagnosis.state == "unknown")
        job.has_unstored_evidence |= has_paged or has_ended
        self.store_evidence(job)
        if (order := self._decide_order(job, view, now)) and order != job.order:
            _log.debug("%s is ordered to end (%s), for %s", job.id, order.action, order.incident)
        job.order = order

    def review(self, job: WatchedJob, changed: list[IncidentRecord], now: float) -> None:
        """Page for what is due, and store the incidents together with their messages."""
        changed_ids = {record.incident.id for record in changed}
        for record in [each for each in changed if not each.is_open] + job.incidents.open_records():
            incident = record.incident
            if self._public_url:
                link = f"{self._public_url}/#/jobs/{job.id}/incidents/{incident.id}"
                incident.url = (incident.url or link) if self._will_be_there(job) else None
            if incident.command is None and self._public_url:
                server = ["--server", self._public_url] if self._is_central else []
                incident.command = shlex.join(["stallwatch", "why", job.id, *server])
            if self.pager.review(job.summary, record, now) or incident.id in changed_ids:
                self.save_record(job, record)

    def _will_be_there(self, job: WatchedJob) -> bool:
        """Whether a link would open. An embedded server ends with its job."""
        if self._is_central or job.view is None:
            return True
        options, reports = job.view.info.options, [r.report for r in job.view.ranks.values()]
        may_be_ended = options.on_stall != "notify" or options.on_exit_hang != "notify"
        is_ending = any(node.ending for node in job.view.nodes) or any(
            r.failure or r.status for r in reports
        )
        return not (job.is_over or job.is_leaving or may_be_ended or is_ending)

    def save_job(self, job: WatchedJob, now: float) -> None:
        job.saved_at = now
        row = rows.job_row(job.owner, job.summary, job.accounts, job.terms())
        self._store.put("jobs", job.id, row)

    def save_record(self, job: WatchedJob, record: IncidentRecord) -> None:
        row = rows.incident_row(job.owner, job.summary, record)
        self._store.put("incidents", record.incident.id, row)

    def store_evidence(self, job: WatchedJob, at_once: bool = False) -> None:
        """Store the job's whole document, if it has changed in a way that must not be lost."""
        is_storing = job.id in self.storing
        if not self._is_central or not (job.has_unstored_evidence or (at_once and is_storing)):
            return  # The document of an embedded server's job is saved by its `run`.
        if at_once or not job.is_large:
            self._store.put("documents", job.id, self._document_row(job)())
        elif not is_storing:
            self.storing[job.id] = asyncio.create_task(self._store_aside(job))

    async def _store_aside(self, job: WatchedJob) -> None:
        try:
            await asyncio.sleep(_PAGE_GOES_FIRST_S)
            self._store.put("documents", job.id, await asyncio.to_thread(self._document_row(job)))
            await asyncio.sleep(_STORED_AGAIN_AFTER_S)
        finally:
            del self.storing[job.id]

    def _document_row(self, job: WatchedJob) -> Callable[[], rows.Row]:
        """Take the job as it is now, and leave the slow part to the function returned."""
        job.has_unstored_evidence = False
        document = brief_document(job)
        document.histories = job.evidence.histories()
        return partial(rows.document_row, job.owner, document, rank_rows(job))

    def _decide_order(self, job: WatchedJob, view: Job, now: float) -> EndOrder | None:
        """Order the end of a job that opted in, for as long as it is found to stand still."""
        if job.order and ended_by(view) == "stallwatch":
            return job.order  # One node has obeyed, and the others have yet to hear of it.
        stall, record = job.diagnosis.stall, job.incidents.stall(view.track)
        if not (stall and record and stall.severity == "page"):
            job.paged_since = None
            return None
        job.paged_since = now if job.paged_since is None else job.paged_since
        if any(other.is_at_work for other in job.verdicts[1:]):
            return None  # Ending the job would end them too.
        options = self.defaults.chosen_by(view.info.options)
        return end_order(view, stall, record.incident.id, options, now - job.paged_since)

    def _silent_with(self, job_id: str) -> list[JobSummary]:
        """List the other jobs that were last heard at about the same time."""
        heard_at = self._jobs[job_id].heard_at
        return [
            job.summary
            for job in self._jobs.values()
            if job.view and job.diagnosis.state == "unknown" and job.id != job_id
            if abs(job.heard_at - heard_at) < TOGETHER_S
        ]

    def _note_outcome(self, message: PageMessage, delivery: Delivery) -> None:
        job = self._jobs.get(message.job.id)
        if job and (record := job.incidents.records.get(message.incident.id)):
            record.note_delivery(delivery)
            self.save_record(job, record)


def _why_no_page(diagnosis: Diagnosis) -> str:
    if any(finding.severity == "page" for finding in diagnosis.findings):
        return ""
    reasons = "; ".join(f"{each.rule}: {each.reason}" for each in diagnosis.abstentions)
    return f"{diagnosis.quiet.waits_for} {reasons}".strip() if diagnosis.quiet else reasons
