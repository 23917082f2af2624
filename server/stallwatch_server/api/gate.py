"""Who is calling, and whether they call too often."""

import time
from collections.abc import Mapping

from stallwatch_server.access import Access, Caller
from stallwatch_server.errors import Refusal
from stallwatch_server.monitor import Monitor
from stallwatch_server.network import PROMISED_PREFIX, digest_of
from stallwatch_server.promises import Promises
from stallwatch_server.rates import RateLimit


class Gate:
    def __init__(self, monitor: Monitor, access: Access) -> None:
        self.monitor = monitor
        self.access = access
        self.promises = Promises(monitor.journal)
        self._rate = RateLimit("requests")

    async def identify(self, method: str, headers: Mapping[str, str]) -> Caller:
        # Without this, any page in a browser could post to a server that needs no token.
        if method != "GET" and headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise Refusal(403, "requests from other web sites are refused")
        authorization = headers.get("authorization", "")
        token = authorization.removeprefix("Bearer ")
        is_promised = token.startswith(PROMISED_PREFIX) and not self.access.is_open
        if is_promised and (caller := await self.promises.find(digest_of(token))):
            return caller
        return await self.access.identify(authorization)

    async def admit(self, method: str, headers: Mapping[str, str], job_id: str = "") -> Caller:
        """Identify the caller, and count the request against their rate for that job, if any."""
        caller = await self.identify(method, headers)
        limit = self.monitor.settings.limits.requests_per_second
        self._rate.spend(f"{job_id}/{caller.name}", limit, time.monotonic())
        return caller
