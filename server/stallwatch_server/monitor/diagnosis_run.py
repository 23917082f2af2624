"""One pass of diagnosis over a job as it was at one moment."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator

from stallwatch_server.diagnosis.engine import Audit, Auditor
from stallwatch_server.diagnosis.model import Diagnosis, Finding, Hearing, Job, Options
from stallwatch_server.monitor.watched import WatchedJob

Diagnose = Callable[[Job, float, Options, Auditor], Diagnosis]

_LONGEST_DOUBT_S = 60.0
_LONGEST_LAG_S = 30
_LATE_S = 3.0


class Examination:
    def __init__(
        self, job: WatchedJob, now: float, all_audits_s: float, lag_s: float, hearing: Hearing
    ) -> None:
        self.job = job
        self.now = now
        self.view: Job | None = None
        self.error: Exception | None = None
        self.spent_s = 0.0
        self._diagnosis = job.diagnosis
        self._audited_s = job.audit.total_s
        self._all_audits_s = max(all_audits_s, job.audit.cost_s * job.pacing.stretch)
        job.pacing.begin(now)
        with self.step():
            self.view = job.current_view(min(math.floor(lag_s), _LONGEST_LAG_S))
        if self.view:
            self.view.hearing = dataclasses.replace(hearing, missed_at=job.missed_at)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Counts its time and keeps its error, so that a fault here touches no other job."""
        began = time.thread_time()
        try:
            yield
        except Exception as error:
            self.error = error
        self.spent_s += time.thread_time() - began

    @property
    def cost_s(self) -> float:
        """An audit has a pace of its own, and must not put off the next look for a stall."""
        return max(self.spent_s - (self.job.audit.total_s - self._audited_s), 0.0)

    def run(self, diagnose: Diagnose, defaults: Options) -> None:
        """Later reports leave a view as it is, so this may run on another thread."""
        if view := self.view:
            with self.step():
                options = defaults.chosen_by(view.info.options)
                self._diagnosis = diagnose(view, self.now, options, self._audit)

    def _audit(self, view: Job, now: float, options: Options) -> Audit:
        is_waiting = self.job.pacing.is_waiting  # Asked late, since the job may just have hung.
        return self.job.audit.findings(
            view, now, options, all_audits_s=self._all_audits_s, is_waiting=is_waiting
        )

    def verdict(self, view: Job) -> Diagnosis:
        """After the server was deaf, a stall is believed once every node has had time to speak."""
        job, stall = self.job, self._diagnosis.stall
        if not stall or stall.certainty == "proven" or not self._awaits_reports(view, stall):
            job.doubted_since = None
            return self._diagnosis
        if job.doubted_since is None:
            job.doubted_since = self.now
        if self.now - job.doubted_since >= _LONGEST_DOUBT_S:
            return self._diagnosis
        return dataclasses.replace(job.diagnosis, findings=(), conclusive=False)

    def _awaits_reports(self, view: Job, stall: Finding) -> bool:
        heard_s, deaf_at = self.now - view.heard_since, self.job.deaf_at
        nodes = [node for node in view.nodes if not node.closed]
        # A stall that began unheard shows its true cause once each node has confirmed it.
        began_unheard = (stall.stalled_s or 0) > heard_s
        if began_unheard and any(heard_s < node.interval_s + _LATE_S for node in nodes):
            is_unconfirmed = any(rank.ledger and not rank.confirmed for rank in view.ranks.values())
            if is_unconfirmed or view.lacks_ranks:
                return True
        unheard = (node for node in nodes if node.seen_at < deaf_at)
        return any(self.now < deaf_at + node.interval_s + _LATE_S for node in unheard)
