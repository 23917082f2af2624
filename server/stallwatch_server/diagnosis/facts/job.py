"""The facts that most rules need, each worked out at most once in a pass."""

from dataclasses import dataclass
from functools import cached_property

from stallwatch_server.diagnosis.facts.cohorts import Cohorts
from stallwatch_server.diagnosis.facts.deadline import Timeout, find_deadline, find_timeout
from stallwatch_server.diagnosis.facts.gpus import Hardware, find_troubles
from stallwatch_server.diagnosis.facts.lifecycle import Lifecycle
from stallwatch_server.diagnosis.facts.load import Overload, find_overload
from stallwatch_server.diagnosis.facts.peers import Peers
from stallwatch_server.diagnosis.facts.rank_groups import RankGroup, waiting_group
from stallwatch_server.diagnosis.facts.usual import UsualPauses
from stallwatch_server.diagnosis.facts.wait_graph import WaitGraph
from stallwatch_server.diagnosis.model import Job, Options
from stallwatch_server.diagnosis.policy.durations import WENT_ON_AFTER_S
from stallwatch_server.diagnosis.policy.thresholds import Deadline, Thresholds
from stallwatch_server.text.words import counted


@dataclass(frozen=True)
class Facts:
    job: Job
    now: float
    options: Options

    @cached_property
    def lifecycle(self) -> Lifecycle:
        return Lifecycle.of(self.job, self.now)

    @cached_property
    def thresholds(self) -> Thresholds:
        return Thresholds.of(self.job, self.options)

    @cached_property
    def graph(self) -> WaitGraph:
        """Who waits for whom. A silent node is lost, unless the job went on without its reports."""
        overdue = self.lifecycle.overdue
        silent = {node.id for node in overdue}
        moves = (
            rank.node.seen_at - rank.report.silent_s
            for rank in (self.job.ranks.values() if overdue else ())
            if rank.node.id not in silent and rank.report.stage == "running"
        )
        moved_at = max(moves, default=float("-inf"))
        mute = {n.id for n in overdue if moved_at > n.seen_at + n.interval_s + WENT_ON_AFTER_S}
        return WaitGraph(Cohorts(self.job, silent - mute, mute))

    @cached_property
    def waiting(self) -> list[RankGroup]:
        """The ranks whose main thread waits in an operation."""
        return [waiting_group(cohort) for cohort in self.graph.waiters]

    @cached_property
    def usual(self) -> UsualPauses:
        return UsualPauses(self.job, self.thresholds)

    @cached_property
    def timeout(self) -> Timeout | None:
        return find_timeout(self.job, self.graph)

    @cached_property
    def deadline(self) -> Deadline | None:
        return find_deadline(self.job, self.graph, self.usual, self.timeout)

    @property
    def is_out_of_time(self) -> bool:
        """The framework will soon give up, so no pause is usual any more."""
        return self.deadline is not None and self.deadline.pages_in_s <= 0

    @cached_property
    def hardware(self) -> Hardware:
        return Hardware(list(find_troubles(self.job)))

    @cached_property
    def peers(self) -> Peers:
        return Peers(self.job)

    @cached_property
    def overload(self) -> Overload | None:
        """The ranks that keep getting more data than their peers."""
        return find_overload(self.peers, self.options.imbalance)

    @cached_property
    def equal_counts(self) -> str:
        """A sentence that rules out uneven data as a cause; empty if the counts cannot."""
        reports = [rank.report for rank in self.job.ranks.values()]
        if len(reports) < 2 or len(reports) < self.job.world_size:
            return ""
        loaders = [report.data.loaders if report.data else () for report in reports]
        lengths = {each[0].length if each else None for each in loaders}
        if len(lengths) > 1:
            return ""
        if (length := lengths.pop()) is not None:
            return (
                f" Batch counts are equal, {counted(length, 'batch')} on every rank: not the cause."
            )
        steps = [report.steps for report in reports]
        if min(steps) > 0 and max(steps) - min(steps) <= 1:
            return " Batch counts are equal so far on every rank: they are not the cause."
        return ""
