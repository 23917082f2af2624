"""Listing, reading and claiming jobs."""

import time
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from stallwatch_server.api import common
from stallwatch_server.api.common import Cursor, JobId, Limit, Reader, TheGate, TheMonitor, problems
from stallwatch_server.auth.access import Caller, unseen
from stallwatch_server.auth.leases import LEASE_PATTERN
from stallwatch_server.config.errors import Refusal
from stallwatch_server.document.model import Document, JobSummary, Model
from stallwatch_server.monitor.monitor import Monitor
from stallwatch_server.monitor.watched import undelivered
from stallwatch_server.store import queries, rows

router = APIRouter(tags=["jobs"])


class JobPage(Model):
    jobs: list[JobSummary]
    next: str | None
    complete: bool
    """False where the database was away, so that past jobs are missing."""


Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Claim(Model):
    promised: dict[Literal["report", "read"], Digest] = Field(
        default_factory=dict,
        description="The SHA-256 of tokens that start with `swp.`, which the job was given "
        "while this server was away, and which are to be good for it from now on.",
    )
    lease: Annotated[str, Field(pattern=f"^{LEASE_PATTERN}$")] | None = Field(
        default=None,
        description="The first half of the SHA-256 of a secret. The report token then lapses, "
        "unless the job is read with its read token and that secret in `Stallwatch-Lease`.",
    )


class JobTokens(Model):
    report_token: str
    read_token: str


async def find_document(monitor: Monitor, caller: Caller, job_id: str, ranks: bool) -> Document:
    if job := monitor.jobs.get(job_id):
        caller.need_to_see(job_id, job.owner, job.user)
        return await job.whole_document() if ranks else job.document()
    stored = await monitor.journal.query(partial(queries.load_job, job_id=job_id))
    if stored is None:
        raise unseen(job_id)
    document = stored.document
    caller.need_to_see(job_id, stored.owner, document.job.user)
    document.incidents = [record.incident for record in stored.records]
    document.undelivered = undelivered(document.incidents)
    return document


@router.get("/api/v1/jobs")
async def list_jobs(
    monitor: TheMonitor,
    caller: Reader,
    name: Annotated[
        str | None, Query(max_length=256, description="An id, a name or a scheduler's id.")
    ] = None,
    active: Annotated[bool, Query(description="Only those that run, or ended lately.")] = False,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> JobPage:
    """Newest first."""
    after = common.position_of(cursor)
    summaries = (job.summary for job in common.visible_jobs(monitor, caller))
    past = partial(
        queries.list_jobs,
        replica=monitor.journal.replica,
        only_active=active,
        after=after,
        limit=limit + 1,
        known_as=name,
        columns=common.scope(caller, "id"),
    )
    jobs, following, is_complete = await common.merged_page(
        (job for job in summaries if name is None or name in (job.id, job.name, job.scheduler_id)),
        None if active and not monitor.journal.replica else monitor.journal.query(past),
        lambda job: (rows.microseconds(job.started_at), job.id),
        after,
        limit,
    )
    return JobPage(jobs=jobs, next=following, complete=is_complete)


@router.get("/api/v1/jobs/{job_id}", response_model=Document, responses=problems(404))
async def get_job(
    monitor: TheMonitor,
    caller: Reader,
    job_id: JobId,
    ranks: Annotated[bool, Query(description="Include what grows with the job's size.")] = True,
) -> Response:
    """The document that `--save` writes."""
    document = await find_document(monitor, caller, job_id, ranks)
    return Response(document.encoded(ranks), media_type="application/json")


@router.post("/api/v1/jobs/{job_id}/token", openapi_extra={"security": [{"HTTPBearer": []}]})
async def claim_job(
    request: Request, gate: TheGate, job_id: JobId, claim: Claim | None = None
) -> JobTokens:
    """Claim a job id, and get tokens that are good for that job alone."""
    # Not counted against the caller's rate: under srun, every task of a job asks at once.
    caller = await gate.identify(request.scope, request.headers)
    caller.need("report")
    if caller.job is not None:
        raise Refusal(403, "a job's token cannot be exchanged for others")
    if gate.access.is_open:
        # Its sidecars need no token, and the job is theirs: they may run as another user.
        return JobTokens(report_token="", read_token="")
    job = await gate.monitor.claim(job_id, caller.owner)
    claim = claim or Claim()
    if claim.lease:
        gate.leases.renew((caller.owner, job_id, claim.lease), time.monotonic())
    if claim.promised:
        job.promises += 1
        if job.promises > gate.monitor.settings.limits.ranks_per_job:
            raise Refusal(429, "this job has more tokens than it may have ranks")
        for right, digest in claim.promised.items():
            gate.promises.add(digest, right, caller.owner, job_id)
    await gate.monitor.journal.flushed(1.0)
    return JobTokens(
        report_token=gate.access.job_token("report", caller.owner, job_id, claim.lease),
        read_token=gate.access.job_token("read", caller.owner, job_id),
    )
