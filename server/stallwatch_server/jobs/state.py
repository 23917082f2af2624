"""The live state of one job, rebuilt from its nodes' reports."""

import math

from stallwatch_agent.wire.report import JobInfo, Report
from stallwatch_server.diagnosis.model import Identity, Job, Node, Rank
from stallwatch_server.diagnosis.policy.thresholds import has_settled
from stallwatch_server.jobs.interning import Interner
from stallwatch_server.jobs.ledgers import LedgerPool
from stallwatch_server.jobs.stages import Stages


class JobState:
    def __init__(self, job_id: str, info: JobInfo) -> None:
        self.id = job_id
        self.info = info
        self._nodes: dict[str, Node] = {}
        self._positions: dict[str, tuple[int, int]] = {}
        self._processes: dict[str, dict[Identity, Rank]] = {}
        self.ledgers = LedgerPool()
        self._interner = Interner()
        self._heard_at = float("-inf")
        self._heard_interval = 0.0
        self._heard_since = 0.0
        self._stages = Stages()
        self._is_paused = False
        self._resumed_at = -math.inf
        self._views: list[Job] = []

    def carry_on_from(self, attempt: int) -> None:
        """Note the attempt that the job had got to before this server heard of it."""
        first = self._stages.tracks[0]
        first.known = max(first.known, attempt - self.info.restarts)
        self._views = []

    def begins_anew(self, report: Report, now: float) -> bool:
        """Whether the job was restarted, or a later job has arrived at the same id."""
        if report.job.restarts != self.info.restarts:
            return report.job.restarts > self.info.restarts
        if report.sidecar <= self._positions.get(report.node, (-1, -1))[0] or not self._nodes:
            return False
        began_at = now - max((rank.age_s for rank in report.ranks), default=math.inf)
        return began_at > self._heard_at and all(
            node.closed or node.is_overdue(now) for node in self._nodes.values()
        )

    def apply(self, report: Report, now: float) -> bool:
        """Take in a report, or return False for one that a newer has overtaken.

        Raises ``msgspec.DecodeError``, with nothing changed, if a ledger is malformed.
        """
        if report.job.restarts < self.info.restarts:
            return False
        is_restart = self.begins_anew(report, now)
        if not is_restart and self._is_overtaken(report, now):
            return False
        pool = LedgerPool() if is_restart else self.ledgers
        ledgers = pool.hold(report.node, report.ledgers)

        self.ledgers = pool
        if is_restart:
            is_later_job = report.job.restarts == self.info.restarts
            self._stages = Stages(self._stages.tracks[0].launches() + is_later_job)
            for table in (self._nodes, self._positions, self._processes):
                table.clear()
        self.info = report.job
        self._positions[report.node] = report.sidecar, report.number
        if now - self._heard_at > self._heard_interval + 3:
            self._heard_since = now
        self._heard_at, self._heard_interval = now, report.interval_s

        node = Node(
            report.node,
            report.host,
            now,
            report.interval_s,
            report.last,
            report.ending,
            report.notes,
            report.may_fall_silent,
            report.evidence,
            report.runs_script,
        )
        self._nodes[node.id] = node
        before, is_first = self._processes.get(node.id, {}), node.id not in self._processes
        processes = {}
        for entry in report.ranks:
            ledger = None if entry.ledger is None else ledgers[entry.ledger]
            rank = Rank(entry, node, ledger, entry.steady and ledger is not None)
            earlier = before.get(identity := rank.identity)
            rank.born_at = now - entry.age_s if earlier is None else earlier.born_at
            if earlier is None:
                if is_first and entry.stage == "exited":
                    self._stages.found_ended.add(identity)
            else:
                rank.confirmed |= ledger is not None and ledger is earlier.ledger
                self._interner.intern(entry, earlier.report)
                if self._is_paused and earlier.report.stopped and not entry.stopped:
                    self._resumed_at = now
            processes[identity] = rank
        for identity in before.keys() - processes.keys():
            self._stages.forget(identity)
        self._processes[node.id] = processes
        self._views = []
        return True

    def has_settled(self, node: str) -> bool:
        """Whether its ledgers have stood still for long enough to prove something."""
        return all(has_settled(rank) or not rank.ledger for rank in self._processes[node].values())

    def views(self, lag_s: float = 0.0) -> list[Job]:
        """Return one for each world that is watched. Most jobs have one."""
        if not self._views or self._views[0].lag_s != lag_s:
            self._views = self._build_views(lag_s)
            self._is_paused = any(view.is_paused for view in self._views)
        return self._views

    def _is_overtaken(self, report: Report, now: float) -> bool:
        sidecar, number = self._positions.get(report.node, (-1, -1))
        if report.sidecar == sidecar:
            return report.number <= number
        # Sidecars are numbered by their node's wall clock, which may have been set back.
        return report.sidecar < sidecar and not self._nodes[report.node].is_overdue(now)

    def _build_views(self, lag_s: float) -> list[Job]:
        nodes = list(self._nodes.values())
        job = Job(self.id, self.info, 0, 0, {}, nodes, self._heard_since)
        job.lag_s, job.resumed_at = lag_s, self._resumed_at
        processes = [rank for node in self._processes.values() for rank in node.values()]
        silent = {node for node in nodes if node.is_overdue(self._heard_at - lag_s)}
        return self._stages.views(job, processes, silent)
