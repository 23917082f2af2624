"""From a job and its diagnosis to the document, as pure functions."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from stallwatch_agent.wire.ledger import Ledger
from stallwatch_agent.wire.report import JobInfo, RankReport
from stallwatch_server.diagnosis.model import Diagnosis, Evidence, Finding, Job, Rank, State
from stallwatch_server.document.headlines import name_hosts
from stallwatch_server.document.model import (
    Document,
    EvidenceLine,
    Incident,
    JobSummary,
    MergedStack,
    RankRow,
    RankState,
)
from stallwatch_server.incidents.figures import RANKS_WITH_PASSES, data_columns
from stallwatch_server.incidents.stacks import merge_stacks
from stallwatch_server.text.words import counted, name_ranks

_HOSTS_LISTED = 16
_NOTES_LISTED = 32
_UNSEEN_NAMED = 65536


def incident_id(finding: Finding, job: Job, occurrence: int = 0) -> str:
    """From the evidence alone, so that a restarted server or a second one arrives at the same."""
    parts = (job.id, job.attempt, finding.topic, finding.fingerprint, occurrence)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def incident_from(finding: Finding, job: Job, at: datetime) -> Incident:
    """A newly opened incident. ``paged_at`` is left for whoever pages."""
    return Incident(
        id=incident_id(finding, job),
        job_id=job.id,
        attempt=job.attempt,
        kind=finding.kind,
        severity=finding.severity,
        certainty=finding.certainty,
        ranks=sorted(finding.ranks),
        hosts=sorted({job.ranks[rank].node.host for rank in finding.ranks if rank in job.ranks}),
        waiting=sorted(finding.waiting),
        summary=finding.summary,
        advice=finding.advice,
        evidence=[_evidence_line(line, job) for line in finding.evidence],
        opened_at=at,
        stalled_seconds=None if finding.stalled_s is None else round(finding.stalled_s, 1),
        wasted_rank_hours=round(_wasted_seconds(finding, job) / 3600, 3),
    )


def build_document(
    job: Job,
    diagnosis: Diagnosis,
    incidents: Iterable[Incident],
    *,
    ranks: bool = True,
    started_at: datetime | None = None,
) -> Document:
    """With ``ranks`` false, whatever grows with the number of ranks is left out."""
    document = Document(job=summarize(job, diagnosis.state, started_at), incidents=list(incidents))
    document.stacks = stalled_stacks(job, diagnosis)
    if ranks:
        document.ranks = rank_table(job, job.ranks, document.job.steps)
    return document


def stalled_stacks(job: Job, diagnosis: Diagnosis) -> list[MergedStack]:
    return merge_stacks(job, diagnosis.stall.ranks) if diagnosis.stall else []


def summarize(job: Job, state: State, started_at: datetime | None = None) -> JobSummary:
    reports = [rank.report for rank in job.ranks.values()]
    step_lengths = sorted(report.step_s for report in reports if report.step_s is not None)
    checkpoint_ages = (report.checkpoint_age_s for report in reports)
    return JobSummary(
        id=job.id,
        attempt=job.attempt,
        state=state,
        world_size=job.world_size,
        watched=len(reports),
        frameworks=sorted({report.framework for report in reports if report.framework}),
        steps=furthest_step(job),
        step_seconds=step_lengths[len(step_lengths) // 2] if step_lengths else None,
        checkpoint_age_seconds=min((a for a in checkpoint_ages if a is not None), default=None),
        nodes=len({rank.node.id for rank in job.ranks.values()}),
        hosts=sorted({rank.node.host for rank in job.ranks.values()})[:_HOSTS_LISTED],
        not_watched=_not_watched(job, state),
        started_at=started_at,
        **identity_of(job.info),
    )


def identity_of(info: JobInfo) -> dict[str, Any]:
    """The part of a summary that any one report gives."""
    fields = ("name", "user", "scheduler_id", "partition", "account")
    return {field: getattr(info, field) for field in fields}


def furthest_step(job: Job) -> int:
    return max((rank.report.steps for rank in job.ranks.values()), default=0)


def rank_table(job: Job, numbers: Iterable[int], furthest: int) -> list[RankRow]:
    return [rank_row(job.ranks[number], furthest) for number in sorted(numbers)]


def rank_state(report: RankReport) -> RankState:
    if report.failure or report.status:
        return "failed"
    if report.stage == "exited":
        return "exited"
    if report.stopped:
        return "stopped"
    if report.stage in ("starting", "joining"):
        return "starting"
    if report.stage != "running":
        return "exiting"
    return "waiting" if report.waiting else "running"


def rank_row(rank: Rank, furthest: int) -> RankRow:
    report = rank.report
    waits_in, where = _first_wait(rank.ledger)
    return RankRow(
        rank=report.rank,
        host=rank.node.host,
        pid=report.pid,
        state=rank_state(report),
        steps=report.steps,
        lag=furthest - report.steps,
        waited_seconds=round(report.waited_s, 3),
        quiet_seconds=round(report.quiet_s, 1),
        waits_in=waits_in,
        where=where,
        phase=report.phase,
        **data_columns(report, with_passes=report.world_size <= RANKS_WITH_PASSES),
    )


def _first_wait(ledger: Ledger | None) -> tuple[str | None, str | None]:
    if ledger is None:
        return None, None
    for thread in sorted(ledger.threads, key=lambda thread: not thread.main):
        for wait in thread.waits:
            call = ledger.calls[wait.call]
            return f'{call.op} "{wait.name}"' if wait.name else call.op, call.site.where
    return None, None


def _evidence_line(evidence: Evidence, job: Job) -> EvidenceLine:
    line = EvidenceLine(ranks=sorted(evidence.ranks), what=evidence.what, where=evidence.where)
    if len(evidence.ranks) == 1 and (rank := job.ranks.get(evidence.ranks[0])):
        line.host, line.pid = rank.node.host or None, rank.report.pid or None
    return line


def _wasted_seconds(finding: Finding, job: Job) -> float:
    if finding.stalled_s is not None:
        return finding.stalled_s * job.world_size
    # The rank that waits least shows what communication itself costs.
    least = min((rank.report.waited_s for rank in job.ranks.values()), default=0.0)
    held_up = (job.ranks[rank] for rank in finding.waiting if rank in job.ranks)
    return sum(rank.report.waited_s - least for rank in held_up)


def _not_watched(job: Job, state: State) -> list[str]:
    hosts: dict[str, set[str]] = defaultdict(set)
    for node in job.nodes:
        for note in node.notes:
            hosts[note].add(node.host)
    ranks: dict[str, set[int]] = defaultdict(set)
    for number, rank in job.ranks.items():
        for note in rank.report.blind + rank.report.notes:
            ranks[note].add(number)
    notes = list(job.notes)
    if job.unprobed:
        causes = "`python -I`, a PYTHONPATH of its own, or no Python"
        notes.append(f"{name_ranks(job.unprobed)}: joined without the probe ({causes})")
    if len(job.ranks) + len(job.unprobed) < job.world_size and state != "starting":
        causes = "not started, no probe, or no way to the server: see `stallwatch doctor`"
        notes.append(f"{_name_unseen(job)}: no report has arrived ({causes})")
    notes += [f"{name_hosts(sorted(where))}: {note}" for note, where in hosts.items()]
    notes += [f"{name_ranks(who)}: {note}" for note, who in ranks.items()]
    return notes[:_NOTES_LISTED]


def _name_unseen(job: Job) -> str:
    # A world size is only a claim, and must not decide how much is allocated.
    if job.world_size > _UNSEEN_NAMED:
        return counted(job.world_size - len(job.ranks), "rank")
    return name_ranks(set(range(job.world_size)).difference(job.ranks, job.unprobed))
