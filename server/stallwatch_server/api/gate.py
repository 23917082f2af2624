"""Who is calling, and whether they call too often."""

import math
import time
from collections.abc import Mapping

from stallwatch_server.access import Access, Caller
from stallwatch_server.errors import Refusal
from stallwatch_server.leases import LEASE_HEADER, Leases, lease_name, lease_named_in
from stallwatch_server.monitor import Monitor
from stallwatch_server.network import PROMISED_PREFIX, digest_of
from stallwatch_server.promises import Promises
from stallwatch_server.rates import RateLimit


class Gate:
    def __init__(self, monitor: Monitor, access: Access) -> None:
        self.monitor = monitor
        self.access = access
        self.promises = Promises(monitor.journal)
        self.leases = Leases()
        self._rate = RateLimit("requests")
        self._opened_at = time.monotonic()

    async def identify(self, method: str, headers: Mapping[str, str]) -> Caller:
        # Without this, any page in a browser could post to a server that needs no token.
        if method != "GET" and headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise Refusal(403, "requests from other web sites are refused")
        authorization = headers.get("authorization", "")
        caller = await self._holder_of(authorization)
        if caller.job is not None:
            if name := lease_named_in(authorization):
                self._need_lease(caller.owner, caller.job, name)
            elif secret := headers.get(LEASE_HEADER):
                self.leases.renew((caller.owner, caller.job, lease_name(secret)), time.monotonic())
        return caller

    async def _holder_of(self, authorization: str) -> Caller:
        token = authorization.removeprefix("Bearer ")
        is_promised = token.startswith(PROMISED_PREFIX) and not self.access.is_open
        if is_promised and (caller := await self.promises.find(digest_of(token))):
            return caller
        return await self.access.identify(authorization)

    def _need_lease(self, owner: str, job_id: str, name: str) -> None:
        settings, job = self.monitor.settings, self.monitor.jobs.get(job_id)
        # The reports of a job that outlived this server's last run may come before its poll.
        assumed_at = self._opened_at if job and not job.is_over else -math.inf
        age_s = time.monotonic() - self.leases.renewed_at((owner, job_id, name), assumed_at)
        if age_s > (settings.forget_after if job else settings.linger):
            raise Refusal(401, "this token has lapsed with the `stallwatch run` that it was for")

    async def admit(self, method: str, headers: Mapping[str, str], job_id: str = "") -> Caller:
        """Identify the caller, and count the request against their rate for that job, if any."""
        caller = await self.identify(method, headers)
        limit = self.monitor.settings.limits.requests_per_second
        self._rate.spend(f"{job_id}/{caller.name}", limit, time.monotonic())
        return caller
