"""``stallwatch status``"""

import json
import sys
from typing import Annotated

from pydantic_core import to_jsonable_python

from stallwatch_agent.options import ServerAccess
from stallwatch_cli import lookup
from stallwatch_cli.client import connect
from stallwatch_cli.following import follow
from stallwatch_cli.render import paint, table, wants_color
from stallwatch_cli.server_options import AsJson, option, with_access
from stallwatch_server.document import overview
from stallwatch_server.document.model import Incident
from stallwatch_server.document.overview import JobStatus
from stallwatch_server.text.words import counted, format_duration

_LEAST_HOURS = 0.05
_HEADINGS = ("JOB", "STATE", "USER", "SCHEDULER", "RANKS", "STEPS", "STALLED", "WASTED", "CAUSE")


@with_access
def app(
    access: ServerAccess,
    watch: Annotated[bool, option("watch", "Keep it up to date until Ctrl-C.")] = False,
    as_json: AsJson = False,
) -> None:
    """List jobs, the worst first: a server's, or else your own on this machine."""
    client = connect(access)

    def describe() -> str:
        documents = []
        if lookup.means_own_jobs(access):
            documents = [lookup.refreshed(one, ranks=False) for one in lookup.saved_documents()]
            jobs = [document.job for document in documents]
            incidents = [
                incident.model_copy(update={"job_id": document.job.id})
                for document in documents
                for incident in document.incidents
                if not incident.resolved_at
            ]
        else:
            with lookup.explaining_absence(access):
                jobs, incidents = lookup.active_jobs(client), lookup.open_incidents(client)
        statuses = overview.worst_first(jobs, incidents)
        last_words = {document.job.id: overview.last_word(document) for document in documents}
        return _as_json(statuses) if as_json else _render(statuses, last_words)

    if watch:
        follow(describe, as_log=as_json)
    else:
        print(describe())


def _as_json(jobs: list[JobStatus]) -> str:
    rows = [dict(job, incidents=incidents) for job, incidents in jobs]
    return json.dumps({"jobs": to_jsonable_python(rows)})


def _row(status: JobStatus, last_word: Incident | None) -> tuple[str, ...]:
    job, wasted, cause, stalled = status.job, status.wasted_rank_hours, "", ""
    if worst := next(iter(status.incidents), last_word):
        cause = overview.cause(worst) + (" (then cancelled)" * (worst.resolution == "cancelled"))
        if worst.stalled_seconds is not None:
            stalled = format_duration(worst.stalled_seconds)
    watched = f"{job.watched}/" if job.watched != job.world_size else ""
    return (
        job.id,
        job.state,
        job.user,
        job.scheduler_id or "",
        f"{watched}{job.world_size}",
        f"{job.steps:,}",
        stalled,
        f"{wasted:,.1f} rank-h" if wasted >= _LEAST_HOURS else "",
        cause,
    )


def _tally(jobs: list[JobStatus]) -> str:
    states = ", ".join(f"{count} {state}" for state, count in overview.count_states(jobs).items())
    wasted = sum(job.wasted_rank_hours for job in jobs)
    cost = f"; {wasted:,.1f} rank-hours wasted" if wasted >= _LEAST_HOURS else ""
    return f"{counted(len(jobs), 'job')}: {states}{cost}"


def _render(jobs: list[JobStatus], last_words: dict[str, Incident | None]) -> str:
    if not jobs:
        return "No job is being watched."
    color = wants_color(sys.stdout)
    rows = [_row(each, last_words.get(each.job.id)) for each in jobs]
    used = [column for column in range(len(_HEADINGS)) if any(row[column] for row in rows)]
    heading, *lines = table([[row[column] for column in used] for row in (_HEADINGS, *rows)])
    styles = {"page": "red", "notice": "yellow"}
    for index, job in enumerate(jobs):
        if severity := job.severity:
            lines[index] = paint(lines[index], styles[severity], color)
    return "\n".join([_tally(jobs), paint(heading, "bold", color), *lines])
