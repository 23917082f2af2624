"""``/metrics``: the jobs, a bounded choice of their ranks, and the server's own health."""

import typing
from collections import Counter

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from stallwatch_server.config.clock import utc_now
from stallwatch_server.diagnosis.kinds import kinds
from stallwatch_server.diagnosis.model import State
from stallwatch_server.document.model import RankState
from stallwatch_server.incidents.describe import rank_table
from stallwatch_server.metrics.exposition import Exposition, labelled
from stallwatch_server.monitor.monitor import Monitor
from stallwatch_server.monitor.watched import WatchedJob
from stallwatch_server.text.words import printable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_LEAST_RANKS = 4
_REPORT_RESULTS = ("accepted", "overtaken", "malformed", "denied", "too_large", "limited")
_HELP = {
    "jobs": "Jobs in memory, by state.",
    "open_incidents": "Open incidents, by kind and severity.",
    "jobs_omitted": "Jobs that have no series of their own, because of limits.metric_jobs.",
    "job_info": "Names of a job. Always 1.",
    "job_state": "1 for the state that a job is in, 0 for the others.",
    "job_world_size": "Ranks that a job has.",
    "job_ranks": "Watched ranks of a job, by state.",
    "job_ranks_omitted": "Watched ranks of a job that have no series of their own.",
    "job_steps": "Steps of a job's furthest rank in this attempt.",
    "job_step_seconds": "The usual length of a job's step.",
    "job_lag_steps": "Steps between a job's furthest rank and its last.",
    "job_stalled_seconds": "How long a job has stood still, or 0.",
    "job_wasted_rank_seconds": "Rank time that a job's open incidents have cost.",
    "job_checkpoint_age_seconds": "Time since a job's last checkpoint.",
    "job_incident": "Open incidents of a job.",
    "rank_steps": "Steps of a rank in this attempt.",
    "rank_lag_steps": "Steps by which a rank is behind the furthest.",
    "rank_waiting": "1 while a rank waits in a collective or for a message.",
    "rank_wait_seconds_total": "Time that a rank has spent waiting for others.",
    "rank_batches": "Batches that a rank has read in this pass of its loader.",
    "rank_samples_total": "Samples that a rank has processed.",
    "rank_loader_length": "Batches that a rank's loader expects in this pass.",
    "rank_epoch": "Passes of its loader that a rank has begun.",
    "rank_tokens_total": "Tokens that a rank has told stallwatch.step of.",
    "rank_elements_total": "Elements in the batches that a rank has read.",
    "rank_input_seconds_total": "Time that a rank has spent waiting for batches.",
    "rank_compute_seconds_total": "Time that a rank has spent on its steps, without any waits.",
    "rank_blamed": "1 while an open incident names a rank.",
    "reports_total": "Reports received, by what became of them.",
    "report_interval_seconds": "How often healthy nodes are asked to report.",
    "lag_seconds": "How late the server has recently been for its own timers.",
    "diagnoses_total": "Passes of diagnosis over one job.",
    "diagnosis_seconds_total": "Time spent on diagnosis.",
    "diagnosis_errors_total": "Passes of diagnosis that raised an error.",
    "deliveries_total": "Attempts to deliver a message, by receiver and result.",
    "outbox_messages": "Messages that wait to be delivered.",
    "database_up": "1 unless the last write to the database failed.",
    "database_errors_total": "Failed attempts to open or write the database.",
    "database_backlog_rows": "Changed rows that wait to be written.",
    "silences": "Silences in force.",
}


def scrape(monitor: Monitor, jobs: list[WatchedJob]) -> bytes:
    text, limits = Exposition("stallwatch_", _HELP), monitor.settings.limits
    _add_totals(text, jobs)
    live = [job for job in jobs if not job.is_over or job.book.open_records()]
    shown = sorted(live, key=_urgency)[: limits.metric_jobs]
    text.add("jobs_omitted", len(live) - len(shown))
    room = limits.metric_ranks
    for job in shown:
        _add_job(text, job)
        allowed = min(limits.metric_ranks_per_job, max(room, _LEAST_RANKS * _is_paged(job)))
        room -= _add_ranks(text, job, allowed)
    _add_health(text, monitor)
    registry = CollectorRegistry(auto_describe=False)
    ProcessCollector(namespace="stallwatch", registry=registry)
    return text.encoded() + generate_latest(registry)


def _is_paged(job: WatchedJob) -> bool:
    return any(record.is_page for record in job.book.open_records())


def _urgency(job: WatchedJob) -> tuple[bool, bool, int, str]:
    return not _is_paged(job), not job.book.open_records(), -job.summary.world_size, job.id


def _add_totals(text: Exposition, jobs: list[WatchedJob]) -> None:
    states = Counter(job.diagnosis.state for job in jobs)
    for state in typing.get_args(State):
        text.add("jobs", states[state], labelled(state=state))
    incidents = Counter(
        (record.incident.kind, record.incident.severity)
        for job in jobs
        for record in job.book.open_records()
    )
    for kind in kinds():
        for severity in ("page", "notice"):
            text.add(
                "open_incidents", incidents[kind, severity], labelled(kind=kind, severity=severity)
            )


def _add_job(text: Exposition, job: WatchedJob) -> None:
    summary, own = job.summary, labelled(training_job=job.id)
    names = {
        name: printable(getattr(summary, name) or "")
        for name in ("name", "user", "scheduler_id", "partition", "account")
    }
    text.add("job_info", 1, labelled(training_job=job.id, **names))
    for state in typing.get_args(State):
        text.add("job_state", state == summary.state, labelled(training_job=job.id, state=state))
    text.add("job_world_size", summary.world_size, own)
    text.add("job_steps", summary.steps, own)
    text.add("job_step_seconds", summary.step_seconds, own)
    text.add("job_checkpoint_age_seconds", summary.checkpoint_age_seconds, own)
    incidents = [record.incident for record in job.book.open_records()]
    stalled = max((incident.stalled_seconds or 0 for incident in incidents), default=0)
    text.add("job_stalled_seconds", stalled, own)
    wasted = max((incident.wasted_rank_hours for incident in incidents), default=0)
    text.add("job_wasted_rank_seconds", round(wasted * 3600, 1), own)
    alike = Counter((one.kind, one.severity, one.certainty) for one in incidents)
    for (kind, severity, certainty), count in alike.items():
        text.add(
            "job_incident",
            count,
            labelled(training_job=job.id, kind=kind, severity=severity, certainty=certainty),
        )
    if (tally := job.tally) and tally.states:
        text.add("job_lag_steps", summary.steps - tally.fewest_steps, own)
        for state in typing.get_args(RankState):
            text.add("job_ranks", tally.states[state], labelled(training_job=job.id, state=state))


def _add_ranks(text: Exposition, job: WatchedJob, allowed: int) -> int:
    if job.view is None or job.tally is None:
        return 0
    pages_first = sorted(job.book.open_records(), key=lambda record: not record.is_page)
    blamed = [rank for record in pages_first for rank in record.incident.ranks]
    rows = rank_table(job.view, job.tally.ranks_that_matter(blamed, allowed), job.summary.steps)
    text.add("job_ranks_omitted", len(job.view.ranks) - len(rows), labelled(training_job=job.id))
    suspects = set(blamed)
    for row in rows:
        own = labelled(training_job=job.id, rank=str(row.rank), host=printable(row.host))
        text.add("rank_steps", row.steps, own)
        text.add("rank_lag_steps", row.lag, own)
        text.add("rank_waiting", row.state == "waiting", own)
        text.add("rank_wait_seconds_total", row.waited_seconds, own)
        text.add("rank_batches", row.batches, own)
        text.add("rank_samples_total", row.samples, own)
        text.add("rank_loader_length", row.length, own)
        text.add("rank_epoch", row.epoch, own)
        text.add("rank_tokens_total", row.tokens, own)
        text.add("rank_elements_total", row.elements, own)
        text.add("rank_input_seconds_total", row.input_seconds, own)
        text.add("rank_compute_seconds_total", row.compute_seconds, own)
        text.add("rank_blamed", row.rank in suspects, own)
    return len(rows)


def _add_health(text: Exposition, monitor: Monitor) -> None:
    for result in _REPORT_RESULTS:
        text.add("reports_total", monitor.counts[result], labelled(result=result))
    text.add("report_interval_seconds", monitor.interval_s)
    text.add("lag_seconds", monitor.lag_s)
    text.add("diagnoses_total", monitor.counts["diagnoses"])
    text.add("diagnosis_seconds_total", monitor.diagnosis_s)
    text.add("diagnosis_errors_total", monitor.counts["diagnosis_errors"])
    for name, lane in monitor.outbox.lanes.items():
        for result in ("delivered", "retried", "failed", "shadow"):
            text.add(
                "deliveries_total", lane.outcomes[result], labelled(receiver=name, result=result)
            )
        text.add("outbox_messages", sum(map(len, lane.queues.values())), labelled(receiver=name))
    text.add("database_up", monitor.journal.fault is None)
    text.add("database_errors_total", monitor.journal.failures)
    text.add("database_backlog_rows", monitor.journal.backlog)
    text.add("silences", len(monitor.silences.current(utc_now())))
