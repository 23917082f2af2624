"""Serves what the page polls: the API's data, in the words that the terminal and pages use.

These routes change with the page, and are no part of the public API.
"""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Response

from stallwatch_server.api.common import JobId, Reader, TheMonitor
from stallwatch_server.api.incidents import list_incidents
from stallwatch_server.api.jobs import find_document, list_jobs
from stallwatch_server.document import headlines, overview
from stallwatch_server.document.model import Incident
from stallwatch_server.document.overview import JobStatus

router = APIRouter(include_in_schema=False)

_ALL = 100_000
_JOBS_LISTED = 200
_PAGES_LISTED = 15


def _answer(view: dict[str, object]) -> Response:
    headers = {"Cache-Control": "no-store"}
    return Response(msgspec.json.encode(view), headers=headers, media_type="application/json")


def _brief(incident: Incident) -> dict[str, object]:
    kept = {"id", "job_id", "severity", "opened_at", "resolved_at", "resolution", "stalled_seconds"}
    return incident.model_dump(mode="json", include=kept) | {"cause": overview.cause(incident)}


def _row(status: JobStatus) -> dict[str, object]:
    return status.job.model_dump(mode="json") | {
        "incidents": [_brief(incident) for incident in status.incidents],
        "wasted_rank_hours": status.wasted_rank_hours,
    }


def _matches(status: JobStatus, search: str) -> bool:
    job, causes = status.job, map(overview.cause, status.incidents)
    names = (job.id, job.name, job.user, job.scheduler_id, job.partition, job.account, job.state)
    text = " ".join([*filter(None, names), *job.hosts, *causes]).casefold()
    return all(word in text for word in search.casefold().split())


@router.get("/api/v1/overview")
async def cluster_view(
    monitor: TheMonitor, caller: Reader, search: Annotated[str, Query(max_length=256)] = ""
) -> Response:
    active = await list_jobs(monitor, caller, active=True, limit=_ALL)
    unresolved = await list_incidents(monitor, caller, only_open=True, limit=_ALL)
    pages = await list_incidents(monitor, caller, severity="page", limit=_PAGES_LISTED)
    jobs = overview.worst_first(active.jobs, unresolved.incidents)
    found = [job for job in jobs if _matches(job, search)] if search else jobs
    return _answer(
        {
            "only_job": caller.job,
            "states": overview.count_states(jobs),
            "idle_ranks": sum(job.world_size for job, _ in jobs if job.state == "stalled"),
            "wasted_rank_hours": sum(job.wasted_rank_hours for job in jobs),
            "found": len(found),
            "jobs": [_row(job) for job in found[:_JOBS_LISTED]],
            "pages": [_brief(incident) for incident in pages.incidents],
            "complete": active.complete and pages.complete,
        }
    )


@router.get("/api/v1/jobs/{job_id}/view")
async def job_view(monitor: TheMonitor, caller: Reader, job_id: JobId) -> Response:
    """Under the job's own path, by which a proxy finds the replica that has it."""
    document = await find_document(monitor, caller, job_id, ranks=False)
    view = document.model_dump(mode="json", exclude={"ranks", "histories"})
    for incident, shown in zip(document.incidents, view["incidents"], strict=True):
        shown["cause"] = overview.cause(incident)
        shown["headline"] = headlines.headline(document.job, incident)
        shown["rows"] = headlines.evidence_rows(incident)
        shown["facts"] = headlines.facts(document.job, incident)
    return _answer(view | {"may_acknowledge": caller.may_manage})
