"""One job in the server's memory: its reports, its last diagnosis and its incidents."""

import asyncio
import math
from collections.abc import Iterable
from datetime import datetime

import msgspec

from stallwatch_agent.wire.report import EndOrder, Report
from stallwatch_server.access import proven_user
from stallwatch_server.describe import identity_of, rank_table, stalled_stacks, summarize
from stallwatch_server.diagnosis.model import Diagnosis, Job
from stallwatch_server.document import Document, Incident, JobSummary
from stallwatch_server.errors import Refusal
from stallwatch_server.histories import History, compare_histories
from stallwatch_server.incidents import IncidentBook, ender
from stallwatch_server.jobs import JobState
from stallwatch_server.pacing import Audit, Pacing, Stance
from stallwatch_server.settings import Limits
from stallwatch_server.stacks import MergedStack
from stallwatch_server.tally import Tally
from stallwatch_server.thrift import Thrifty

_LARGE = 2048
_COSTLY_S = 0.05
_RANKS_AT_ONCE = 1024
_RANKS_STORED = 4096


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
        self._stacks: Thrifty[MergedStack] = Thrifty()
        self._histories: Thrifty[History] = Thrifty()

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
        state = self._state or JobState(self.id, report.job)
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
            self.order = None
            self.pacing.forget_nodes()
        self.pacing.hear(report.node, _stance(report, state), now)
        return True

    def remember(self, summary: JobSummary) -> None:
        """For a job that reports to another server."""
        self._summary = summary

    def current_view(self, lag_s: float) -> Job | None:
        return self._state.view(lag_s) if self._state else None

    def conclude(self, view: Job, diagnosis: Diagnosis) -> None:
        self._is_summary_stale |= view is not self.view or diagnosis.state != self.diagnosis.state
        if view is not self.view:
            self._tally = None
        self.view, self.diagnosis = view, diagnosis
        stall = diagnosis.stall
        is_stalled = stall is not None and stall.stalled_s is not None
        if is_stalled and any(rank.report.process for rank in view.ranks.values()):
            # Kept when the job is ended, and merged only if someone asks.
            self._stacks.set(lambda: stalled_stacks(view, diagnosis))
        elif diagnosis.state == "running" and not self.book.stall() and not ender(view):
            self._stacks.clear()
            self._histories.clear()
        if stall and (is_stalled or not self._histories.is_set):
            self._histories.set(lambda: compare_histories(view, stall.ranks))

    def document(self) -> Document:
        """Without the table of ranks."""
        incidents = [record.incident for record in self.book.records.values()]
        document = Document(job=self.summary.model_copy(), incidents=incidents)
        document.stacks = self._stacks.get()
        if self.failure:
            note = f"the server failed to diagnose this job ({self.failure})"
            document.job.not_watched = [*document.job.not_watched, note]
        document.undelivered = undelivered(incidents)
        return document

    async def whole_document(self) -> Document:
        """Made in pieces, so that reports are heard meanwhile."""
        document, view = self.document(), self.view
        document.histories = self._histories.get()
        if view:
            numbers = sorted(view.ranks)
            for start in range(0, len(numbers), _RANKS_AT_ONCE):
                piece = numbers[start : start + _RANKS_AT_ONCE]
                document.ranks += rank_table(view, piece, document.job.steps)
                await asyncio.sleep(0)
        return document

    def final_document(self) -> Document:
        """To be stored. Of a very large job it has the blamed ranks and the lowest."""
        document = self.document()
        document.histories = self._histories.get()
        if self.view:
            blamed = (rank for one in reversed(document.incidents) for rank in one.ranks)
            numbers = [
                n
                for n in dict.fromkeys([*blamed, *sorted(self.view.ranks)])
                if n in self.view.ranks
            ]
            document.ranks = rank_table(self.view, numbers[:_RANKS_STORED], document.job.steps)
        return document

    def decide_order(self) -> EndOrder | None:
        """Only for a job that opted in, and only while it is found to stand still."""
        if self.order and self.view and ender(self.view) == "stallwatch":
            return self.order  # One node has obeyed, and the others have yet to hear of it.
        finding, record = self.diagnosis.stall, self.book.stall()
        if not (self.view and finding and record):
            return None
        if finding.severity != "page" or finding.stalled_s is None:
            return None
        info, incident = self.view.info, record.incident.id
        if finding.kind == "exit_hang" and info.options.on_exit_hang == "finish":
            if not _has_come_to_rest(self.view):
                return None
            status = _asked_status(self.view)
            return EndOrder(
                action="finish", incident=incident, restarts=info.restarts, status=status
            )
        if info.options.on_stall == "notify" or finding.stalled_s < info.options.end_after:
            return None
        # A script that has run to its end must not be run again.
        action = "kill" if finding.kind == "exit_hang" else info.options.on_stall
        return EndOrder(action=action, incident=incident, restarts=info.restarts)


def _stance(report: Report, state: JobState) -> Stance:
    if report.ledgers:
        return "settled" if report.last or state.has_settled(report.node) else "unsettled"
    has_ranks = not report.last and any(rank.framework for rank in report.ranks)
    return "moving" if has_ranks else "apart"


def _has_come_to_rest(job: Job) -> bool:
    """On every node, since ending one node's ranks makes the launcher end the rest."""
    alive = [rank.report for rank in job.ranks.values() if rank.report.stage != "exited"]
    return all(report.process and not report.process.may_be_writing for report in alive)


def _asked_status(job: Job) -> int | None:
    reports = [job.ranks[number].report for number in sorted(job.ranks)]
    statuses = [r.status if r.asked_status is None else r.asked_status for r in reports]
    if None in statuses or len(statuses) < job.world_size:
        return None
    return next(filter(None, statuses), 0)
