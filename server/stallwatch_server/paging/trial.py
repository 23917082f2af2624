"""Sends a made-up page and its resolution, to see that receivers are set up right."""

import asyncio
import secrets

from stallwatch_server.config.clock import utc_now
from stallwatch_server.document.model import Incident, JobSummary
from stallwatch_server.paging.message import PageMessage
from stallwatch_server.paging.receivers import DeliveryError, Receiver

_PAGE_STANDS_S = 1.0


async def send_trial(receivers: dict[str, Receiver], user: str) -> dict[str, DeliveryError | None]:
    job = JobSummary(
        id="notify-test", name="notify-test", state="stalled", world_size=1, watched=1, user=user
    )
    incident = Incident(
        id=secrets.token_hex(8),
        job_id=job.id,
        kind="blocked",
        severity="page",
        certainty="likely",
        ranks=[0],
        hosts=[],
        waiting=[],
        summary="This is a test of stallwatch's paging. No job has stalled.",
        advice="nothing needs doing.",
        evidence=[],
        opened_at=(now := utc_now()),
        paged_at=now,
    )
    resolved = incident.model_copy(update={"resolved_at": now, "resolution": "ended"})

    async def try_out(name: str) -> DeliveryError | None:
        if error := await receivers[name].attempt(
            PageMessage.of(name, "firing", "page", job, incident)
        ):
            return error
        await asyncio.sleep(_PAGE_STANDS_S)
        return await receivers[name].attempt(
            PageMessage.of(name, "resolved", "resolved", job, resolved)
        )

    return dict(zip(receivers, await asyncio.gather(*map(try_out, receivers)), strict=True))
