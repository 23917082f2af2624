"""The entry point of diagnosis."""

from collections.abc import Callable
from dataclasses import replace

from stallwatch_server.diagnosis.absence.crawl import find_crawl
from stallwatch_server.diagnosis.absence.timing import Timing
from stallwatch_server.diagnosis.course import Course
from stallwatch_server.diagnosis.data import find_data_faults
from stallwatch_server.diagnosis.divergence.deadlock import find_deadlock
from stallwatch_server.diagnosis.failure import find_failure
from stallwatch_server.diagnosis.holdup import find_holdup
from stallwatch_server.diagnosis.lost_contact import find_lost_contact, is_out_of_contact
from stallwatch_server.diagnosis.model import Diagnosis, Finding, Job, Options, State
from stallwatch_server.diagnosis.node_lost import sort_silent_nodes
from stallwatch_server.diagnosis.rank_failed import casualties_of
from stallwatch_server.diagnosis.rank_stopped import find_stopped_ranks, stopped_ranks
from stallwatch_server.diagnosis.startup_stall import (
    find_lone_worlds,
    find_startup_stall,
    is_starting_up,
)
from stallwatch_server.diagnosis.unobserved import hold_back_unobserved
from stallwatch_server.diagnosis.waits.cohorts import Cohorts
from stallwatch_server.diagnosis.waits.graph import WaitGraph

Audit = list[Finding]
Auditor = Callable[[Job, float, Options], Audit]


def audit(job: Job, now: float, options: Options) -> Audit:
    """Run the rules about data, which cost the most and change slowly."""
    return find_data_faults(job, now, options)


def diagnose(job: Job, now: float, options: Options, audit: Auditor = audit) -> Diagnosis:
    """A busy server passes an ``audit`` that may answer with its earlier findings."""
    course = Course.of(job, now)
    if course.is_ended_by_stallwatch:
        if len(job.nodes) > 1 and not course.is_over and not course.is_unheard:
            return Diagnosis("stalled", conclusive=False)  # Until every node has obeyed.
        return Diagnosis("failed" if course.status != 0 else "finished", conclusive=False)
    if is_out_of_contact(job, course):
        lost = find_lost_contact(job, course, options)
        return Diagnosis("unknown", (lost,) if lost else (), conclusive=False)
    if not course.is_over and job.is_paused:
        return Diagnosis("paused", conclusive=False)

    stall = _find_stall(job, course, options) if job.ranks else None
    stall = stall and hold_back_unobserved(job, stall, options)
    findings = [replace(stall, fingerprint=_fingerprint(job))] if stall else []
    if course.cancelled_at is None:
        findings += _find_other_faults(job, course, options, stall, audit)
    return Diagnosis(_state(job, course, stall), tuple(findings))


def _find_stall(job: Job, course: Course, options: Options) -> Finding | None:
    """The most specific cause wins, so that one stall is one incident."""
    timing = Timing.of(job, options)
    graph = WaitGraph(Cohorts(job, *sort_silent_nodes(job, course)))
    if casualties := casualties_of(job):
        if failure := find_failure(job, course, casualties, graph, timing):
            return failure
        # Ranks that are on their way out after that are not stalled.
        if course.now - casualties[-1].at < timing.notice_s:
            return None
    if course.is_over or course.status is not None or course.cancelled_at is not None:
        return None
    if deadlock := find_deadlock(job, graph, timing):
        return deadlock
    if stopped := stopped_ranks(job):
        return find_stopped_ranks(job, stopped, graph, timing)
    if is_starting_up(job, course):
        return find_startup_stall(job, course, options, timing)
    return find_holdup(job, course, graph, options, timing)


def _find_other_faults(
    job: Job, course: Course, options: Options, stall: Finding | None, audit: Auditor
) -> list[Finding]:
    if lone_worlds := find_lone_worlds(job):
        return [lone_worlds]
    findings = list(audit(job, course.now, options))
    if not course.is_over and not (stall and stall.kind == "gil_contention"):
        findings += filter(None, [find_crawl(job, options)])
    return findings


def _fingerprint(job: Job) -> str:
    """How far the job got, which a second server would see too."""
    reports = [rank.report for rank in job.ranks.values()]
    return f"{max(r.operations for r in reports)} {max(r.steps for r in reports)}"


def _state(job: Job, course: Course, stall: Finding | None) -> State:
    if course.is_over:
        return "failed" if stall else course.final_state(job)
    if stall and (stall.severity == "page" or stall.kind != "slow_phase"):
        return "stalled"
    reports = (rank.report for rank in job.ranks.values())
    has_begun = any(r.progress or r.stage not in ("starting", "joining") for r in reports)
    return "running" if has_begun else "starting"
