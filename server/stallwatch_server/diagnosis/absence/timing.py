"""When a pause is worth a notice, and when a page."""

from dataclasses import dataclass

from stallwatch_agent.wire.report import RankReport
from stallwatch_server.diagnosis.absence.cause import Cause
from stallwatch_server.diagnosis.model import Job, Options, Rank

_NOTICE_S = 10.0
_REST_S = 5.0
_MARGIN = 2.0
"""How many times longer than any before a pause may be."""
_LONGEST_NAP = 10
"""A first sleep of up to this many times ``stall_after`` is waited out."""
_NAP_UNSEEN_S = 3.0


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

    def to_connect(self, ranks: list[Rank]) -> float:
        """Where ranks were slow to start, on crowded nodes or in great number, that is slow too."""
        started_in_s = max(rank.report.age_s - rank.report.quiet_s for rank in ranks)
        return min(_MARGIN * started_in_s, self.busy_s)

    def limit(self, cause: Cause, report: RankReport) -> float:
        if cause.patience != "stall":
            return self.busy_s if cause.patience == "busy" else float("inf")
        has_rhythm = report.steps > 1 if report.steps else report.progress > 2
        if not cause.may_pass or (has_rhythm and not cause.in_phase):
            return max(self.stall_s, cause.ends_within_s)
        # It might idle like this on every step or epoch, and has had no chance to show that yet.
        first_s = _MARGIN * max(0.0, report.age_s - report.quiet_s) if report.steps == 1 else 0.0
        nap_s = cause.nap_s or 0.0
        nap_s = nap_s + _NAP_UNSEEN_S if 1 < nap_s < _LONGEST_NAP * self.stall_s else 0.0
        return max(self.stall_s, min(max(first_s, nap_s), self.busy_s))
