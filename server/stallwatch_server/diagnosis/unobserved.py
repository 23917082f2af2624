"""Counters that stand still because nothing keeps them are no reason to page or to act."""

from dataclasses import replace

from stallwatch_agent.wire.report import RankReport
from stallwatch_server.diagnosis.model import Finding, Job, Options
from stallwatch_server.text.words import name_ranks

_SEEN_WITHOUT_COUNTERS = ("rank_failed", "rank_stopped", "node_lost", "exit_hang")
_LOOK_S = 2.0


def hold_back_unobserved(job: Job, stall: Finding, options: Options) -> Finding:
    if stall.certainty == "proven" or stall.kind in _SEEN_WITHOUT_COUNTERS:
        return stall
    reports = [job.ranks[n].report for n in stall.ranks or stall.waiting if n in job.ranks]
    unobserved = [report.rank for report in reports if _may_be_advancing(report, stall, options)]
    if not unobserved:
        still_s = [r.process.motionless_s for r in reports if r.unobserved and r.process]
        return replace(stall, lasted_s=min(still_s)) if still_s else stall
    reason = next(iter(job.ranks[unobserved[0]].report.blind), "a hook of the probe is off")
    return replace(
        stall,
        kind="slow_phase",
        severity="notice",
        stalled_s=None,
        summary=f"The progress of {name_ranks(unobserved)} is not observed ({reason}), "
        "so the job may well be advancing.",
        advice="call stallwatch.step() in the loop, or pass --progress, to have stalls found.",
    )


def _may_be_advancing(report: RankReport, stall: Finding, options: Options) -> bool:
    """A thread that the kernel has not run at all is seen to stand still without any counter."""
    if not report.unobserved or report.stage == "joining":
        return False
    process = report.process
    needed_s = options.stall_after if stall.severity == "page" else _LOOK_S
    return process is None or process.working or process.motionless_s < needed_s
