"""A job that still advances, but only as fast as a rank's own threads let it."""

from stallwatch_agent.wire.report import RankReport
from stallwatch_server.diagnosis.absence.choice import make_suspect
from stallwatch_server.diagnosis.absence.gil_contention import find_contention
from stallwatch_server.diagnosis.absence.phases import recognise_phase
from stallwatch_server.diagnosis.absence.wording import (
    equal_counts,
    evidence_of,
    group_alike,
    numbers,
    summary_of,
)
from stallwatch_server.diagnosis.model import Evidence, Finding, Job, Options

TOPIC = "crawl"
_NOTICE_S = 10.0
_NOTICED_AT = 5
_PAGES_AT = 10


def find_crawl(job: Job, options: Options) -> Finding | None:
    soon_s = min(_NOTICE_S, options.stall_after / 2)
    starved = []
    for rank in job.ranks.values():
        report, process = rank.report, rank.report.process
        if process is None or report.stage != "running" or _slowdown(report) < _NOTICED_AT:
            continue
        if process.starved_s < max(soon_s, report.quiet_s + 1):
            continue
        suspect = make_suspect(report, process, 0.0, soon_s)
        phase = recognise_phase(suspect)
        if not (phase and phase.long) and (cause := find_contention(suspect)):
            starved.append((rank, cause))
    if not starved:
        return None
    groups = group_alike(starved)
    ranks = numbers(starved)
    lasted_s = max(cause.lasted_s for _, cause in starved)
    slowdown = max(_slowdown(rank.report) for rank, _ in starved)
    pace = Evidence(ranks, f"a step takes {slowdown:,.0f} times as long as it used to")
    return Finding(
        kind="gil_contention",
        severity="page" if lasted_s >= options.stall_after and slowdown >= _PAGES_AT else "notice",
        certainty="likely",
        ranks=ranks,
        waiting=tuple(sorted(job.ranks.keys() - ranks)),
        summary=f"The job still advances, but crawls. {summary_of(groups, ())}{equal_counts(job)}",
        advice=groups[0][0][1].advice,
        evidence=(*evidence_of(groups), pace),
        topic=TOPIC,
    )


def _slowdown(report: RankReport) -> float:
    return (report.recent_step_s or 0.0) / report.step_s if report.step_s else 0.0
