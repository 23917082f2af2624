"""The routes for the server's own health and its metrics."""

from typing import Literal

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse

from stallwatch_agent.wire.report import VERSION
from stallwatch_server.api.common import Reader, TheMonitor, visible_jobs
from stallwatch_server.document.model import SCHEMA_VERSION, Model
from stallwatch_server.metrics.scrape import CONTENT_TYPE, scrape

router = APIRouter(tags=["health"])


class Health(Model):
    status: Literal["ok", "degraded"]
    problems: list[str]
    report_version: int = VERSION
    schema_version: int = SCHEMA_VERSION


@router.get("/healthz")
async def health(monitor: TheMonitor) -> Health:
    """Needs no token. A degraded server still pages, so it answers 200 and is not restarted."""
    checks = {
        "the database is unavailable": monitor.store.fault,
        "the server is overloaded": monitor.scheduler.lag_s > 2,
        "a receiver is failing": monitor.outbox.is_failing(),
        "diagnosis is failing": any(job.errors for job in monitor.jobs.values()),
    }
    problems = [problem for problem, is_so in checks.items() if is_so]
    return Health(status="degraded" if problems else "ok", problems=problems)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(monitor: TheMonitor, caller: Reader) -> Response:
    """For Prometheus: the jobs that the caller sees, and the server's own health."""
    return Response(scrape(monitor, visible_jobs(monitor, caller)), media_type=CONTENT_TYPE)
