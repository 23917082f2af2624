"""One job in the server's memory: its reports, its last diagnosis and its incidents."""

import asyncio
import heapq
import math
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import islice

import msgspec

from stallwatch_agent.wire.report import EndOrder, Report
from stallwatch_server.auth.access import proven_user
from stallwatch_server.config.errors import Refusal
from stallwatch_server.config.settings import Limits
from stallwatch_server.diagnosis.model import Diagnosis, Job, Options
from stallwatch_server.diagnosis.policy import end_order
from stallwatch_server.document.model import Document, Incident, JobSummary, RankRow
from stallwatch_server.incidents.book import IncidentBook, ender
from stallwatch_server.incidents.describe import identity_of, rank_row, summarize
from stallwatch_server.incidents.evidence import Evidence
from stallwatch_server.jobs.state import JobState
from stallwatch_server.monitor.pacing import Audit, Pacing, Stance
from stallwatch_server.monitor.tally import Tally

_LARGE = 2048
_COSTLY_S = 0.05
_RANKS_AT_ONCE = 1024


def undelivered(incidents: Iterable[Incident]) -> list[str]:
    reasons = (
        f"{delivery.receiver}: {delivery.error}"
        for incident in incidents
        for delivery in incident.deliveries
        if delivery.error
    )
    return list(dict.fromkeys(reasons))


class WatchedJob:
    def __init__(self, owner: str, remembered: JobSummary, now: float) -> None:
        self.id = remembered.id
        self.owner = owner
        self.book = IncidentBook()
        self.view: Job | None = None
        """The job as it was last diagnosed; ``None`` until it reports to this process."""
        self.diagnosis = Diagnosis(remembered.state)
        self.order: EndOrder | None = None
        self.pacing = Pacing()
        self.audit = Audit()
        self.is_leaving = False
        """It stays only until its last messages are delivered."""
        self.is_confirmed = True
        """The database has been asked whether the job has a past, or another owner."""
        self.promises = 0
        self.heard_at = now
        self.saved_at = now
        self.failure: str | None = None
        """What the last diagnosis raised."""
        self.deaf_at = -math.inf
        """When the server last missed or refused reports, which is no silence of the job's."""
        self.missed_at = -math.inf
        """When a report may have been lost for good, which could have been its last."""
        self.has_unstored_evidence = False
        self.is_being_stored = False
        self.doubted_since: float | None = None
        self.diagnosed = asyncio.Event()
        self.diagnosed_as_of = -math.inf
        self.is_examined = False
        """On another thread, at this moment."""
        self.may_page = False
        """That examination is the first since all its nodes have settled in their waits."""
        self._state: JobState | None = None
        self._summary = remembered
        self._is_summary_stale = False
        self._tally: Tally | None = None
        self._sizes: dict[str, tuple[int, int]] = {}
        self._ranks = self._bytes = 0
        self._evidence = Evidence()
        self._stored_ranks: list[RankRow] = []
        """From the database, for as long as their nodes have not reported to this process."""
        self._paged_at: float | None = None

    @classmethod
    def new(cls, job_id: str, owner: str, now: float, at: datetime) -> "WatchedJob":
        user = proven_user(owner) or ""
        summary = JobSummary(
            id=job_id, name=job_id, state="starting", world_size=0, watched=0, user=user
        )
        summary.started_at = at
        return cls(owner, summary, now)

    @property
    def nodes(self) -> int:
        return len(self._sizes)

    @property
    def is_large(self) -> bool:
        return self._ranks >= _LARGE

    @property
    def is_costly(self) -> bool:
        """Its diagnosis would keep reports and other jobs waiting."""
        return self.is_large or self.pacing.cost_s > _COSTLY_S

    @property
    def user(self) -> str:
        return self._state.info.user if self._state else self._summary.user

    @property
    def is_over(self) -> bool:
        return self.diagnosis.state in ("finished", "failed")

    @property
    def summary(self) -> JobSummary:
        if self._is_summary_stale and self.view:
            self._summary = summarize(self.view, self.diagnosis.state, self._summary.started_at)
            self._is_summary_stale = False
        return self._summary

    @property
    def tally(self) -> Tally | None:
        if self._tally is None and self.view:
            self._tally = Tally(self.view)
        return self._tally

    def take(self, report: Report, size: int, limits: Limits, now: float) -> bool:
        """False for a report that was overtaken. Raises ``Refusal`` with nothing changed."""
        is_restart = self._state is not None and self._state.begins_anew(report, now)
        sizes = {} if is_restart else self._sizes
        old_ranks, old_bytes = sizes.get(report.node, (0, 0))
        ranks = (self._ranks if sizes else 0) + len(report.ranks) - old_ranks
        others = (self._bytes if sizes else 0) - old_bytes
        shared = self._state.ledgers.size_without(report.node) if self._state and sizes else 0
        claimed = max((rank.world_size for rank in report.ranks), default=0)
        if max(ranks, claimed) > limits.ranks_per_job:
            raise Refusal(
                422, f"a job may have {limits.ranks_per_job} ranks (limits.ranks_per_job)"
            )
        if report.node not in sizes and len(sizes) >= limits.nodes_per_job:
            raise Refusal(
                422, f"a job may have {limits.nodes_per_job} nodes (limits.nodes_per_job)"
            )
        if others + shared + size > limits.job_bytes:
            raise Refusal(
                413, f"a job's reports may fill {limits.job_bytes} bytes (limits.job_bytes)"
            )

        user = proven_user(self.owner)
        if user is not None and report.job.user != user:
            report = msgspec.structs.replace(
                report, job=msgspec.structs.replace(report.job, user=user)
            )
        is_first = self._state is None
        state = self._state or self._first_state(report)
        try:
            if not state.apply(report, now):
                return False
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise Refusal(422, f"a ledger is malformed: {error}") from None
        own = size - sum(map(len, report.ledgers))
        sizes[report.node] = len(report.ranks), own
        self._state, self._sizes, self._ranks, self._bytes = state, sizes, ranks, others + own
        self.heard_at, self.is_leaving = now, False
        if is_first:  # It is found by its name from now on, though its first diagnosis may wait.
            self._summary = self._summary.model_copy(update=identity_of(report.job))
        if is_restart:
            self.order, self._stored_ranks = None, []
            self._evidence.note_recovery()
            self.pacing.forget_nodes()
        self.pacing.hear(report.node, _stance(report, state), now)
        return True

    def _first_state(self, report: Report) -> JobState:
        state = JobState(self.id, report.job)
        is_running = any(rank.stage != "exited" for rank in report.ranks) and not report.ending
        is_later_job = self.is_over and is_running and not report.job.restarts
        state.carry_on_from(self._summary.attempt + is_later_job)
        if is_later_job:
            self._stored_ranks = []
        return state

    def restore(self, stored: Document) -> None:
        """Take up what the database has of it. What has been reported here is newer."""
        self._evidence.restore(stored)
        self._stored_ranks = stored.ranks
        if self._state:
            self._state.carry_on_from(stored.job.attempt)

    def remember(self, summary: JobSummary, now: float) -> None:
        """For a job that reports to another server."""
        self._summary, self.diagnosis = summary, Diagnosis(summary.state)
        if summary.state != "unknown":
            self.heard_at = now

    def current_view(self, lag_s: float) -> Job | None:
        return self._state.view(lag_s) if self._state else None

    def conclude(self, view: Job, diagnosis: Diagnosis) -> None:
        self._is_summary_stale |= view is not self.view or diagnosis.state != self.diagnosis.state
        if view is not self.view:
            self._tally = None
        self.view, self.diagnosis = view, diagnosis
        self.has_unstored_evidence |= self._evidence.gather(view, diagnosis)
        if diagnosis.state == "running" and not (
            diagnosis.stall or self.book.stall() or ender(view)
        ):
            self._evidence.note_recovery()
        if not view.lacks_ranks and view.ranks:
            self._stored_ranks = []

    def document(self) -> Document:
        """Without the table of ranks."""
        incidents = [record.incident for record in self.book.records.values()]
        document = Document(job=self.summary.model_copy(), incidents=incidents)
        document.stacks = self._evidence.stacks()
        if self.failure:
            note = f"the server failed to diagnose this job ({self.failure})"
            document.job.not_watched = [*document.job.not_watched, note]
        document.undelivered = undelivered(incidents)
        return document

    def with_evidence(self, is_final: bool) -> Document:
        """Without the table of ranks. A final one spares no effort."""
        document = self.document()
        document.stacks = self._evidence.stacks(is_final)
        document.histories = self._evidence.histories(is_final)
        return document

    def rank_rows(self) -> Iterator[list[RankRow]]:
        """In pieces, between which reports can be heard."""
        ranks, steps = self.view.ranks if self.view else {}, self.summary.steps
        stored = [row for row in self._stored_ranks if row.rank not in ranks]
        live = (rank_row(ranks[number], steps) for number in sorted(ranks))
        rows = heapq.merge(live, stored, key=lambda row: row.rank)
        return iter(lambda: list(islice(rows, _RANKS_AT_ONCE)), [])

    async def whole_document(self) -> Document:
        document = self.with_evidence(is_final=False)
        for piece in self.rank_rows():
            document.ranks += piece
            await asyncio.sleep(0)
        return document

    def decide_order(self, defaults: Options, now: float) -> EndOrder | None:
        """Only for a job that opted in, and only while it is found to stand still."""
        if self.order and self.view and ender(self.view) == "stallwatch":
            return self.order  # One node has obeyed, and the others have yet to hear of it.
        stall, record = self.diagnosis.stall, self.book.stall()
        if not (self.view and stall and record and stall.severity == "page"):
            self._paged_at = None
            return None
        self._paged_at = now if self._paged_at is None else self._paged_at
        options = defaults.chosen_by(self.view.info.options)
        return end_order(self.view, stall, record.incident.id, options, now - self._paged_at)


def _stance(report: Report, state: JobState) -> Stance:
    if report.ledgers:
        return "settled" if report.last or state.has_settled(report.node) else "unsettled"
    has_ranks = not report.last and any(rank.framework for rank in report.ranks)
    return "moving" if has_ranks else "apart"
