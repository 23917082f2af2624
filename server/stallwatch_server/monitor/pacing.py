"""When a job is worth diagnosing again. None of this delays a small job on a quiet server."""

import math
import time
from collections import Counter
from typing import Literal

from stallwatch_server.diagnosis import engine
from stallwatch_server.diagnosis.model import Job, Options

_CHANGED_S, _UNCHANGED_S, _CALM_S = 0.2, 1.0, 3.0
_RIPE_REST, _WAITING_REST, _USUAL_REST = 0.5, 3.0, 9.0
"""Seconds of rest for each second that the last diagnosis took."""
_BURST_TAKES = 30.0
"""The reports of a job that has just hung take at most this many times as long as a diagnosis."""
_LONGEST_STRETCH = 10.0

_AUDITS_SHARE = 0.1
_SHORTEST_AUDIT_GAP_S = 0.5
_AUDIT_GAPS_WHILE_WAITING = 6

Stance = Literal["moving", "unsettled", "settled", "apart"]
"""Of a node's ranks. Silent ones are ``settled`` once they can prove something, and a node that
has none, such as a launcher's, is ``apart``.
"""
_WAITING: tuple[Stance, ...] = ("unsettled", "settled")


class Pacing:
    """When a job hangs, all its nodes report at once, and nothing is proven until the last has.

    So a costly diagnosis holds back while those reports come in, and runs as soon as they have.
    """

    def __init__(self) -> None:
        self.diagnosed_at = -math.inf
        self.cost_s = 0.0
        self.stretch = 1.0
        """How many times its CPU time the last diagnosis lasted. Only a large job's is measured."""
        self.has_news = False
        self.is_ripe = False
        """The last of its nodes has just settled."""
        self._stances: dict[str, Stance] = {}
        self._counts: Counter[Stance] = Counter()
        self._burst_at: float | None = None
        """When ranks began to wait, if that was after the last diagnosis."""
        self._settled_at = -math.inf

    @property
    def is_waiting(self) -> bool:
        return any(self._counts[stance] for stance in _WAITING)

    def hear(self, node: str, stance: Stance, now: float) -> None:
        self.has_news = True
        before, counts = self._stances.get(node), self._counts
        if stance == before:
            return
        if stance in _WAITING and self._burst_at is None and not self.is_waiting:
            self._burst_at = now
        self._stances[node] = stance
        counts[stance] += 1
        if before:
            counts[before] -= 1
        if stance == "settled":
            self._settled_at = now
        self.is_ripe = self.is_waiting and not counts["moving"] and not counts["unsettled"]

    def forget_nodes(self) -> None:
        self._stances.clear()
        self._counts.clear()

    def begin(self, now: float) -> None:
        self.diagnosed_at, self.has_news, self.is_ripe, self._burst_at = now, False, False, None

    def note_duration(self, wall_s: float, cpu_s: float) -> None:
        """Bounded, since the server may have been frozen meanwhile."""
        self.stretch = min(wall_s / max(cpu_s, 1e-3), _LONGEST_STRETCH)

    def due_at(self, has_incident: bool, interval_s: float) -> float:
        """Without news, all that can befall a calm job is that a report fails to come."""
        cost_s = self.cost_s * self.stretch
        if self.is_ripe:
            return self.diagnosed_at + (1 + _RIPE_REST) * cost_s
        is_unsettled = self._counts["unsettled"] > 0
        rest = _WAITING_REST if self.is_waiting and not is_unsettled else _USUAL_REST
        idle_s = _UNCHANGED_S if self.is_waiting or has_incident else max(_CALM_S, interval_s + 1)
        pause = _CHANGED_S if self.has_news else idle_s
        due_at = self.diagnosed_at + max(pause, (1 + rest) * cost_s)
        if self._burst_at is None:
            return due_at
        # Some node may never settle, so the burst is also over when no more do.
        ebbs_at = math.inf if is_unsettled else self._settled_at + cost_s
        return max(due_at, min(ebbs_at, self._burst_at + _BURST_TAKES * cost_s))


class Audit:
    """The faults of a job's data. They cost most of a diagnosis, and change slowly."""

    def __init__(self) -> None:
        self.cost_s = self.total_s = 0.0
        self._findings: engine.Audit | None = None
        self._made_at = -math.inf
        self._made_for: tuple[int, bool] | None = None

    def findings(
        self, job: Job, now: float, options: Options, *, all_audits_s: float, is_waiting: bool
    ) -> engine.Audit:
        """The earlier ones, while all jobs' audits would take more than their share of the time."""
        gap_s = all_audits_s / _AUDITS_SHARE
        if gap_s < _SHORTEST_AUDIT_GAP_S:
            gap_s = 0.0
        elif is_waiting:
            gap_s *= _AUDIT_GAPS_WHILE_WAITING
        stage = job.attempt, all(node.closed for node in job.nodes)
        if self._findings is None or stage != self._made_for or now >= self._made_at + gap_s:
            began = time.thread_time()
            self._findings = engine.audit(job, now, options)
            self.cost_s = time.thread_time() - began
            self.total_s += self.cost_s
            self._made_at, self._made_for = now, stage
        return self._findings
