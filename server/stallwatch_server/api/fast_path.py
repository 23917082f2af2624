"""Answers a job's reports and the polls of its document as plain ASGI, and passes on the rest.

That makes a report cheaper, and an embedded server loads FastAPI only if someone needs it.
"""

import asyncio
import logging
import re
import time
from collections.abc import Callable

import msgspec
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stallwatch_agent.wire.report import JOB_ID_PATTERN
from stallwatch_server.api.authenticator import Authenticator
from stallwatch_server.api.bodies import SMALL_BODY, Bodies
from stallwatch_server.api.reports import read_report
from stallwatch_server.config.errors import Refusal
from stallwatch_server.config.log import is_news
from stallwatch_server.monitor.documents import document_of
from stallwatch_server.text.words import printable

_log = logging.getLogger(__name__)
_JOB_PATH = re.compile(r"/api/v1/jobs/([^/]+)(/reports)?")
_POLLS = {b"": True, b"ranks=true": True, b"ranks=false": False}
_REFUSED_AS = {401: "denied", 403: "denied", 413: "too_large", 429: "limited", 503: "limited"}


def explain_refusal(scope: Scope, refusal: Refusal) -> bytes:
    """Log a refusal, and make the body of its answer."""
    reason = printable(str(refusal))
    if is_news(refusal.status, scope["client"][0], re.sub("[0-9]", "", reason)[:16]):
        request = f"{scope['method']} {scope['path'][:200]} from {scope['client'][0]}"
        _log.debug("refused %s with %d: %s", request, refusal.status, reason)
    return msgspec.json.encode({"detail": reason})


class FastPath:
    def __init__(self, auth: Authenticator, load_routes: Callable[[], ASGIApp]) -> None:
        self._auth = auth
        self._monitor = auth.monitor
        self._bodies = Bodies(auth.monitor.settings.limits.report_bytes)
        self._load_routes, self._loading = load_routes, asyncio.Lock()
        self._routes = load_routes() if auth.monitor.is_central else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = {key.decode("latin-1"): text.decode("latin-1") for key, text in scope["headers"]}
        path, scheduler = _JOB_PATH.fullmatch(scope["path"]), self._monitor.scheduler
        job = self._monitor.jobs.get(path[1]) if path else None
        try:
            self._auth.check_host(headers)
            if path and path[2]:
                await _answer(send, 200, await self._report(path[1], scope, headers, receive), {})
            elif job and scope["method"] == "GET" and scope["query_string"] in _POLLS:
                caller = await self._auth.admit(scope, headers, job.id)
                caller.need("read")
                caller.need_to_see(job.id, job.owner, job.user)
                await scheduler.await_turn()
                ranks = _POLLS[scope["query_string"]]
                body = (await document_of(job, ranks)).encoded(ranks)
                await _answer(send, 200, body, {"Poll-After": str(scheduler.poll_after_s)})
            else:
                async with self._bodies.reading(headers, receive, SMALL_BODY) as body:
                    async with self._loading:
                        self._routes = self._routes or await asyncio.to_thread(self._load_routes)
                    await self._routes(scope, _replaying(body, receive), send)
        except Refusal as refusal:
            await _answer(send, refusal.status, explain_refusal(scope, refusal), refusal.headers)

    async def _report(
        self, job_id: str, scope: Scope, headers: dict[str, str], receive: Receive
    ) -> bytes:
        if scope["method"] != "POST":
            raise Refusal(405, "reports are sent with POST", {"Allow": "POST"})
        monitor, owner = self._monitor, None
        limit, job = monitor.settings.limits.report_bytes, monitor.jobs.get(job_id)
        try:
            caller = await self._auth.identify(scope, headers)
            caller.need("report")
            if caller.job not in (None, job_id):
                raise Refusal(403, "this token is for another job")
            if not re.fullmatch(JOB_ID_PATTERN, job_id):
                raise Refusal(422, "a job id is 1 to 128 letters, digits, dots, dashes or _")
            async with self._bodies.reading(headers, receive, limit, owner := caller.owner) as body:
                await monitor.scheduler.await_turn(job)
                report, size = read_report(body, headers.get("content-encoding", "").lower(), limit)
            return msgspec.json.encode(await monitor.receive(job_id, owner, report, size))
        except Refusal as refusal:
            monitor.reports[_REFUSED_AS.get(refusal.status, "malformed")] += 1
            if job and job.owner == owner and refusal.status in (413, 422, 503):
                job.missed_at = time.monotonic()
            raise


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


async def _answer(send: Send, status: int, body: bytes, more: dict[str, str]) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    headers += [(key.encode(), text.encode()) for key, text in more.items()]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
