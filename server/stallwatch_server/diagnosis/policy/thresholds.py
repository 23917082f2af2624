"""Says how long a job may pause, going by its options and by how it has run so far."""

import math
from dataclasses import dataclass

from stallwatch_agent.wire.pause import SlowPlace
from stallwatch_agent.wire.report import RankReport
from stallwatch_server.diagnosis.hypothesis import Cause, Outlook
from stallwatch_server.diagnosis.model import (
    Job,
    Options,
    Quiet,
    Rank,
)
from stallwatch_server.diagnosis.policy.durations import (
    DEADLINE_SHARES,
    ELASTIC_SETTLED_S,
    LONGEST_NAP_STALLS,
    MARGIN,
    NAP_UNSEEN_S,
    NOTICE_S,
    QUEUED_STALLS,
    REST_S,
    SETTLED_S,
)
from stallwatch_server.text.words import format_duration


@dataclass(frozen=True, slots=True)
class Thresholds:
    """The options, stretched for a job whose steps are long."""

    notice_s: float
    stall_s: float
    busy_s: float
    rest_s: float

    @classmethod
    def of(cls, job: Job, options: Options) -> "Thresholds":
        if options.is_one_look:
            return cls(0.0, 0.0, math.inf, math.inf)
        reports = [rank.report for rank in job.ranks.values()]
        step_s = MARGIN * max((report.step_s or 0.0 for report in reports), default=0.0)
        soon_s = min(NOTICE_S, options.stall_after / 2, options.busy_after / 2)
        return cls(
            notice_s=max(soon_s, step_s),
            stall_s=options.stall_after,
            busy_s=max(options.busy_after, step_s),
            rest_s=min(REST_S, options.stall_after),
        )

    @property
    def usual_s(self) -> float:
        """A shorter pause is not looked into."""
        return min(self.notice_s, self.stall_s)

    @property
    def unseen_s(self) -> float:
        """Allow for work that cannot be seen, or that has never been seen before."""
        return min(max(QUEUED_STALLS * self.stall_s, self.notice_s), self.busy_s)

    def page_after(self, outlook: Outlook) -> float:
        return {
            "fatal": 0.0,
            "idle": self.stall_s,
            "waiting": max(self.stall_s, self.notice_s),
            "queued": self.unseen_s,
            "working": self.busy_s,
            "harmless": math.inf,
        }[outlook]

    def usual_idle_s(self, known: SlowPlace) -> float:
        """A pause that was long enough to page teaches nothing, unless it recurs there."""
        longest_s, usual_s = known.idle_s
        if known.early_idle_s < self.busy_s:
            usual_s = max(usual_s, known.early_idle_s)
        has_paged = longest_s >= max(self.stall_s, MARGIN * usual_s)
        return usual_s if has_paged else max(usual_s, longest_s)

    def as_before(self, survived_s: float) -> float:
        """Allow for a wait on a GPU that the job has come back from."""
        return min(MARGIN * survived_s, self.busy_s)

    def to_connect(self, ranks: list[Rank]) -> float:
        """Allow as much time for first connections as the ranks were slow to start."""
        started_in_s = max(rank.report.age_s - rank.report.quiet_s for rank in ranks)
        return min(MARGIN * started_in_s, self.busy_s)

    def grace(self, cause: Cause, report: RankReport, is_in_phase: bool) -> float:
        """Allow for a wait that may come on every step or epoch, and is here for the first time."""
        has_rhythm = report.steps > 1 if report.steps else report.progress > 2
        if not cause.may_pass or (has_rhythm and not is_in_phase):
            return cause.grace_s
        first_s = MARGIN * max(0.0, report.age_s - report.quiet_s) if report.steps == 1 else 0.0
        is_waited_out = 1 < cause.nap_s < LONGEST_NAP_STALLS * self.stall_s
        nap_s = cause.nap_s + NAP_UNSEEN_S if is_waited_out else 0.0
        return min(max(first_s, nap_s, cause.grace_s), self.busy_s)

    def usual_pause(self, what: str, paused_s: float) -> Quiet:
        return Quiet(
            f"{what} for {format_duration(paused_s)}. A pause of under "
            f"{format_duration(self.usual_s)} is usual for this job. If it lasts, it pages after "
            "--stall-after, or after --busy-after where a rank is working.",
            self.stall_s - paused_s,
        )


@dataclass(frozen=True, slots=True)
class Deadline:
    """The framework's own timeout on a wait."""

    timeout_s: float
    waited_s: float
    survived_s: float
    """The job has come back from the same place after this long."""
    advice: str
    has_passed: bool = False
    """The framework has ended a rank for it."""

    @property
    def pages_in_s(self) -> float:
        if self.has_passed:
            return 0.0
        usual_s, latest_s = (share * self.timeout_s for share in DEADLINE_SHARES)
        due_s = latest_s if self.survived_s > usual_s else usual_s
        return due_s - self.waited_s


def has_settled(rank: Rank) -> bool:
    report = rank.report
    return rank.confirmed and report.silent_s >= (
        ELASTIC_SETTLED_S if report.elastic else SETTLED_S
    )
