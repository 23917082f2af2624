"""When a pause is worth a notice, and when a page."""

from dataclasses import dataclass

from stallwatch_agent.wire.report import RankReport
from stallwatch_server.diagnosis.absence.cause import Patience
from stallwatch_server.diagnosis.model import Job, Options

_NOTICE_S = 10.0
_REST_S = 5.0
_MARGIN = 2.0
"""How many times longer than any before a pause may be."""


@dataclass(frozen=True, slots=True)
class Timing:
    notice_s: float
    stall_s: float
    busy_s: float
    rest_s: float
    """Work comes in bursts, and a rest this short between two is not idleness."""

    @classmethod
    def of(cls, job: Job, options: Options) -> "Timing":
        reports = [rank.report for rank in job.ranks.values()]
        idle_s = _MARGIN * max((report.longest_idle_s for report in reports), default=0.0)
        step_s = _MARGIN * max((report.step_s or 0.0 for report in reports), default=0.0)
        soon_s = min(_NOTICE_S, options.stall_after / 2, options.busy_after / 2)
        return cls(
            notice_s=max(soon_s, idle_s, step_s),
            stall_s=max(options.stall_after, idle_s),
            busy_s=max(options.busy_after, idle_s, step_s),
            rest_s=min(_REST_S, options.stall_after),
        )

    def limit(self, patience: Patience, report: RankReport, may_be_a_step: bool) -> float:
        """``may_be_a_step`` is for an idle wait that the job might make on every step."""
        if patience != "stall":
            return self.busy_s if patience == "busy" else float("inf")
        if not may_be_a_step or report.longest_idle_s:
            return self.stall_s
        # No pause has been learnt yet, so the way to the first step is the only measure.
        if report.steps == 1:
            first_s = max(0.0, report.age_s - report.quiet_s)
            return max(self.stall_s, min(_MARGIN * first_s, self.busy_s))
        if report.steps == 0 and report.progress == 0 and report.age_s < self.busy_s:
            return max(self.stall_s, min(3 * self.stall_s, self.busy_s))
        return self.stall_s
