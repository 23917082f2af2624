"""Identifies the caller of a request, and holds them to their rate."""

import ipaddress
import math
import os
import time
from collections.abc import Mapping
from typing import TypeVar
from urllib.parse import urlsplit

from starlette.types import Scope

from stallwatch_server.auth.access import Access, Caller
from stallwatch_server.auth.leases import LEASE_HEADER, lease_name, lease_named_in
from stallwatch_server.auth.rates import RateLimit
from stallwatch_server.config.errors import Refusal
from stallwatch_server.config.network import PROVISIONAL_PREFIX, digest_of
from stallwatch_server.config.settings import Right, split_listen
from stallwatch_server.monitor.monitor import Monitor

K = TypeVar("K")
V = TypeVar("V")

_REMEMBERED = 100_000
_CREDENTIALS_PER_S = 40
"""From one address, of those that take a process or a query to check and are not yet proven."""


def _remember(recent: dict[K, V], key: K, value: V) -> None:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > _REMEMBERED:
        del recent[next(iter(recent))]


class Authenticator:
    def __init__(self, monitor: Monitor, access: Access) -> None:
        self.monitor = monitor
        self.access = access
        self._provisional: dict[str, Caller] = {}
        """By digest, the tokens that a ``run`` made up while the server was away."""
        self._renewed_at: dict[tuple[str, str, str], float] = {}
        """By a job's owner, its id, and the name of its lease."""
        self._rate = RateLimit("requests")
        self._credential_rate = RateLimit("unproven credentials")
        self._opened_at = time.monotonic()
        settings = monitor.settings
        public = urlsplit(settings.public_url or "").hostname
        self._own_names = {"localhost", split_listen(settings.listen)[0].lower(), public}

    def check_host(self, headers: Mapping[str, str]) -> None:
        """Refuse a foreign host name, since any web site can point its own at loopback."""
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
        authorization, find_uid = headers.get("authorization", ""), scope["state"]["find_uid"]
        if self.access.is_open:
            return self.access.local_caller(find_uid(), scope["path"])
        caller = await self._holder_of(authorization, scope)
        if caller.job is not None:
            is_exposed = not self.monitor.is_central and "report" in caller.rights  # In `ps`.
            if is_exposed and find_uid() not in (None, 0, os.geteuid()):
                raise Refusal(403, "this token is another user's")
            if name := lease_named_in(authorization):
                self._need_lease(caller.owner, caller.job, name)
            elif secret := headers.get(LEASE_HEADER):
                self.renew_lease(caller.owner, caller.job, lease_name(secret))
        return caller

    def renew_lease(self, owner: str, job_id: str, name: str) -> None:
        _remember(self._renewed_at, (owner, job_id, name), time.monotonic())

    def add_provisional(self, digest: str, right: Right, owner: str, job_id: str) -> None:
        self.monitor.store.put("promises", digest, {"job_id": job_id, "owner": owner, "may": right})
        _remember(self._provisional, digest, Caller.for_job(right, owner, job_id))

    async def _holder_of(self, authorization: str, scope: Scope) -> Caller:
        token = authorization.removeprefix("Bearer ")
        digest = digest_of(token) if token.startswith(PROVISIONAL_PREFIX) else None
        if digest in self._provisional:
            return self._provisional[digest]
        if not digest and not authorization.lower().startswith("munge"):
            return await self.access.identify(authorization)
        source = f"{scope['client'][0]} {scope['state']['find_uid']()}"
        self._credential_rate.spend(source, _CREDENTIALS_PER_S)
        if digest and (caller := await self.monitor.store.find_provisional(digest)):
            _remember(self._provisional, digest, caller)
        else:
            caller = await self.access.identify(authorization)
        self._credential_rate.refund(source)
        return caller

    def _need_lease(self, owner: str, job_id: str, name: str) -> None:
        settings, job = self.monitor.settings, self.monitor.jobs.get(job_id)
        # The reports of a job that outlived this server's last run may come before its poll.
        assumed_at = self._opened_at if job and not job.is_over else -math.inf
        age_s = time.monotonic() - self._renewed_at.get((owner, job_id, name), assumed_at)
        if age_s > (settings.forget_after if job else settings.linger):
            if job and job.owner == owner:
                job.missed_at = time.monotonic()
            raise Refusal(401, "this token has lapsed with the `stallwatch run` that it was for")

    async def admit(self, scope: Scope, headers: Mapping[str, str], job_id: str = "") -> Caller:
        """Identify the caller, and count the request against their rate for that job, if any."""
        caller = await self.identify(scope, headers)
        self._rate.spend(
            f"{job_id}/{caller.name}", self.monitor.settings.limits.requests_per_second
        )
        return caller
