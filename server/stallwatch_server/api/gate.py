"""Who is calling, and whether they call too often."""

import ipaddress
import math
import time
from collections.abc import Mapping, MutableMapping
from typing import Any
from urllib.parse import urlsplit

from stallwatch_server.api.provisional_tokens import Promises
from stallwatch_server.app.connections import Connection
from stallwatch_server.auth.access import Access, Caller
from stallwatch_server.auth.leases import LEASE_HEADER, Leases, lease_name, lease_named_in
from stallwatch_server.auth.rates import RateLimit
from stallwatch_server.config.errors import Refusal
from stallwatch_server.config.network import PROMISED_PREFIX, digest_of
from stallwatch_server.config.settings import split_listen
from stallwatch_server.monitor.monitor import Monitor

Scope = MutableMapping[str, Any]

_CREDENTIALS_PER_S = 40
"""From one address, of those that take a process or a query to check and are not yet proven."""


def connection_of(scope: Scope) -> Connection:
    connection: Connection = scope["state"]["connection"]
    return connection


class Gate:
    def __init__(self, monitor: Monitor, access: Access) -> None:
        self.monitor = monitor
        self.access = access
        self.promises = Promises(monitor.journal)
        self.leases = Leases()
        self._rate = RateLimit("requests")
        self._credential_rate = RateLimit("unproven credentials")
        self._opened_at = time.monotonic()
        settings = monitor.settings
        public = urlsplit(settings.public_url or "").hostname
        self._own_names = {"localhost", split_listen(settings.listen)[0].lower(), public}

    def check_host(self, headers: Mapping[str, str]) -> None:
        """Another site's page may point its own name at loopback, and ask as the browser's user."""
        if not self.access.is_open:
            return
        try:
            name = urlsplit(f"//{headers.get('host', 'localhost')}").hostname or ""
            if name in self._own_names or ipaddress.ip_address(name).is_loopback:
                return
        except ValueError:
            pass
        raise Refusal(403, "without tokens, this server answers to localhost and public_url only")

    async def identify(self, scope: Scope, headers: Mapping[str, str]) -> Caller:
        # Without this, any page in a browser could post to a server that needs no token.
        is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if scope["method"] != "GET" and is_foreign:
            raise Refusal(403, "requests from other web sites are refused")
        authorization, connection = headers.get("authorization", ""), connection_of(scope)
        if self.access.is_open:
            return self.access.local_caller(connection.uid, scope["path"])
        caller = await self._holder_of(authorization, connection)
        if caller.job is not None:
            if not self.monitor.is_central and "report" in caller.rights:
                # Launchers show this token in the process list.
                self.access.need_to_be_owner(connection.uid)
            if name := lease_named_in(authorization):
                self._need_lease(caller.owner, caller.job, name)
            elif secret := headers.get(LEASE_HEADER):
                self.leases.renew((caller.owner, caller.job, lease_name(secret)), time.monotonic())
        return caller

    async def _holder_of(self, authorization: str, connection: Connection) -> Caller:
        token = authorization.removeprefix("Bearer ")
        is_promised = token.startswith(PROMISED_PREFIX)
        if is_promised and (caller := self.promises.known(digest_of(token))):
            return caller
        if not is_promised and not authorization.lower().startswith("munge"):
            return await self.access.identify(authorization)
        source = f"{connection.client[0]} {connection.uid}"
        self._credential_rate.spend(source, _CREDENTIALS_PER_S, time.monotonic())
        caller = await self.promises.find(digest_of(token)) if is_promised else None
        caller = caller or await self.access.identify(authorization)
        self._credential_rate.refund(source)
        return caller

    def _need_lease(self, owner: str, job_id: str, name: str) -> None:
        settings, job = self.monitor.settings, self.monitor.jobs.get(job_id)
        # The reports of a job that outlived this server's last run may come before its poll.
        assumed_at = self._opened_at if job and not job.is_over else -math.inf
        age_s = time.monotonic() - self.leases.renewed_at((owner, job_id, name), assumed_at)
        if age_s > (settings.forget_after if job else settings.linger):
            if job and job.owner == owner:
                job.missed_at = time.monotonic()
            raise Refusal(401, "this token has lapsed with the `stallwatch run` that it was for")

    async def admit(self, scope: Scope, headers: Mapping[str, str], job_id: str = "") -> Caller:
        """Identify the caller, and count the request against their rate for that job, if any."""
        caller = await self.identify(scope, headers)
        limit = self.monitor.settings.limits.requests_per_second
        self._rate.spend(f"{job_id}/{caller.name}", limit, time.monotonic())
        return caller
