"""The first stop of every request.

It answers the two that each running job makes all the time, its reports and the poll of its
document, as plain ASGI. That halves the cost of a report, and an embedded server loads FastAPI
only if someone asks it for anything else.
"""

import asyncio
import contextlib
import re
import time
from collections.abc import Awaitable, Callable

import msgspec

from stallwatch_agent.wire.report import JOB_ID_PATTERN, Report
from stallwatch_server.api.bodies import SMALL_BODY, Bodies, Message, Receive
from stallwatch_server.api.gate import Gate, Scope, connection_of
from stallwatch_server.api.reports import read_report
from stallwatch_server.config.errors import Refusal
from stallwatch_server.monitor.watched import WatchedJob
from stallwatch_server.text.words import printable

Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

_REPORTS_PER_TURN = 24
_POLLS_PER_S = 100
_HELD_S = 5.0
_JOB_PATH = re.compile(r"/api/v1/jobs/([^/]+)(/reports)?")
_is_job_id = re.compile(JOB_ID_PATTERN).fullmatch
_POLLS = {b"": True, b"ranks=true": True, b"ranks=false": False}
_REFUSED_AS = {401: "denied", 403: "denied", 413: "too_large", 429: "limited", 503: "limited"}


class Front:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._bodies = Bodies(gate.monitor.settings.limits.report_bytes)
        self._api: App | None = None
        self._loading = asyncio.Lock()
        self._turns = asyncio.Semaphore(_REPORTS_PER_TURN)

    def load_api(self) -> App:
        from stallwatch_server.api.app import create_app

        self._api = self._api or create_app(self._gate)
        return self._api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = {key.decode("latin-1"): text.decode("latin-1") for key, text in scope["headers"]}
        method, path = scope["method"], _JOB_PATH.fullmatch(scope["path"])
        job = self._gate.monitor.jobs.get(path[1]) if path else None
        connection_of(scope).note_request()
        try:
            self._gate.check_host(headers)
            if path and path[2]:
                await _answer(send, 200, await self._report(path[1], scope, headers, receive))
            elif job and method == "GET" and scope["query_string"] in _POLLS:
                caller = await self._gate.admit(scope, headers, job.id)
                caller.need("read")
                caller.need_to_see(job.id, job.owner, job.user)
                await self._await_turn()  # Or many polls would crowd out the reports.
                ranks = _POLLS[scope["query_string"]]
                document = await job.whole_document() if ranks else job.document()
                pause = {"Poll-After": str(len(self._gate.monitor.jobs) // _POLLS_PER_S)}
                await _answer(send, 200, document.encoded(ranks), pause)
            else:
                async with self._bodies.reading(_length(headers), receive, SMALL_BODY) as body:
                    await (await self._loaded_api())(scope, _replaying(body, receive), send)
        except Refusal as refusal:
            body = msgspec.json.encode({"detail": printable(str(refusal))})
            await _answer(send, refusal.status, body, refusal.headers)

    async def _loaded_api(self) -> App:
        async with self._loading:
            return self._api or await asyncio.to_thread(self.load_api)

    async def _await_turn(self, job: WatchedJob | None = None) -> None:
        """Sending a page takes dozens of turns of the loop, so each must stay short."""
        began, monitor = time.monotonic(), self._gate.monitor
        async with self._turns:
            await asyncio.sleep(0)
        if job and job.may_page:  # Its own reports would only slow that diagnosis down.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_HELD_S):
                    await job.diagnosed.wait()
            async with self._turns:
                await asyncio.sleep(0)
        monitor.queued_s = max(monitor.queued_s, time.monotonic() - began)

    async def _report(
        self, job_id: str, scope: Scope, headers: dict[str, str], receive: Receive
    ) -> bytes:
        if scope["method"] != "POST":
            raise Refusal(405, "reports are sent with POST", {"Allow": "POST"})
        monitor = self._gate.monitor
        try:
            caller = await self._gate.identify(scope, headers)
            caller.need("report")
            if caller.job not in (None, job_id):
                raise Refusal(403, "this token is for another job")
            if not _is_job_id(job_id):
                raise Refusal(422, "a job id is 1 to 128 letters, digits, dots, dashes or _")
            report, size = await self._read_report(job_id, caller.owner, headers, receive)
            return msgspec.json.encode(await monitor.receive(job_id, caller.owner, report, size))
        except Refusal as refusal:
            monitor.counts[_REFUSED_AS.get(refusal.status, "malformed")] += 1
            raise

    async def _read_report(
        self, job_id: str, owner: str, headers: dict[str, str], receive: Receive
    ) -> tuple[Report, int]:
        monitor = self._gate.monitor
        limit, job = monitor.settings.limits.report_bytes, monitor.jobs.get(job_id)
        setting = " (limits.report_bytes)"
        try:
            async with self._bodies.reading(
                _length(headers), receive, limit, setting, owner
            ) as body:
                await self._await_turn(job)
                return read_report(body, headers.get("content-encoding", "").lower(), limit)
        except Refusal as refusal:
            if job and job.owner == owner and refusal.status in (413, 422, 503):
                job.missed_at = time.monotonic()
            raise


def _length(headers: dict[str, str]) -> int:
    return int(headers.get("content-length", 0))


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


async def _answer(send: Send, status: int, body: bytes, more: dict[str, str] | None = None) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    if more:
        headers += [(key.encode(), text.encode()) for key, text in more.items()]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
