"""Counts a job's ranks by state, and picks those that get series of their own in a scrape."""

import statistics
from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from stallwatch_server.diagnosis.model import Job
from stallwatch_server.incidents.ranks import rank_state


class RankStats:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._reports = [rank.report for rank in job.ranks.values()]
        self.fewest_steps = min((report.steps for report in self._reports), default=0)
        self.states = Counter(map(rank_state, self._reports))

    def ranks_that_matter(self, blamed: Iterable[int], allowed: int) -> list[int]:
        """Pick the blamed, then clear outliers, then the lowest, whose series stay the same."""
        ranks = self._job.ranks
        if len(ranks) <= allowed:
            return list(ranks)
        if allowed <= 0:
            return []
        few = max(1, allowed // 8)
        wanted = [*blamed, *self._behind[:few], *self._waited_for[:few], *self._numbers[:allowed]]
        return [rank for rank in dict.fromkeys(wanted) if rank in ranks][:allowed]

    @cached_property
    def _numbers(self) -> list[int]:
        return sorted(self._job.ranks)

    @cached_property
    def _behind(self) -> list[int]:
        """The ranks that lag by more than the age of their reports explains, worst first."""
        report_age_s = max(node.interval_s for node in self._job.nodes)
        step_s = max(report.step_s or 0 for report in self._reports) or report_age_s
        slack = 1 + 2 * report_age_s / max(step_s, 1e-3)
        least = statistics.median_low(report.steps for report in self._reports) - slack
        behind = sorted((r.steps, r.rank) for r in self._reports if r.steps < least)
        return [rank for _, rank in behind]

    @cached_property
    def _waited_for(self) -> list[int]:
        least_s = statistics.median_low(report.waited_s for report in self._reports) / 2
        late = sorted((r.waited_s, r.rank) for r in self._reports if r.waited_s < least_s)
        return [rank for _, rank in late]
