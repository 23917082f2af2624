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
_GOING = ("starting", "running")
"""A program with no framework and no steps never leaves the first."""
_NOTICE_S = 10.0
_NOTICED_AT = 5
_PAGES_AT = 10


def find_crawl(job: Job, options: Options) -> Finding | None:
    soon_s = min(_NOTICE_S, options.stall_after / 2)
    starved = []
    for rank in job.ranks.values():
        report, process = rank.report, rank.report.process
        if process is None or report.stage not in _GOING or report.slowdown < _NOTICED_AT:
            continue
        if process.starved_s < soon_s or not is_starved_across_steps(report):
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
    slowdown = max(rank.report.slowdown for rank, _ in starved)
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


def is_starved_across_steps(report: RankReport) -> bool:
    return report.process is not None and report.process.starved_s >= report.process.seen_s + 1
