"""The first stop of every request.

It answers the two that each running job makes all the time, its reports and the poll of its
document, as plain ASGI. That halves the cost of a report, and an embedded server loads FastAPI
only if someone asks it for anything else.
"""

import asyncio
import contextlib
import re
import time
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

import msgspec

from stallwatch_agent.wire.report import JOB_ID_PATTERN
from stallwatch_server.api.gate import Gate
from stallwatch_server.api.reports import read_report
from stallwatch_server.errors import Refusal
from stallwatch_server.headlines import printable
from stallwatch_server.watched import WatchedJob

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

SMALL_BODY = 64 * 1024
_REPORTS_PER_TURN = 24
_POLLS_PER_S = 100
_BODY_AWAITED_S = 30.0
_HELD_S = 5.0
_JOB_PATH = re.compile(r"/api/v1/jobs/([^/]+)(/reports)?")
_is_job_id = re.compile(JOB_ID_PATTERN).fullmatch
_POLLS = {b"": True, b"ranks=true": True, b"ranks=false": False}
_REFUSED_AS = {401: "denied", 403: "denied", 413: "too_large", 429: "limited"}


class Front:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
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
        try:
            if path and path[2]:
                await _answer(send, 200, await self._report(path[1], method, headers, receive))
            elif job and method == "GET" and scope["query_string"] in _POLLS:
                caller = await self._gate.admit(method, headers, job.id)
                caller.need("read")
                caller.need_to_see(job.id, job.owner, job.user)
                await self._await_turn()  # Or many polls would crowd out the reports.
                ranks = _POLLS[scope["query_string"]]
                document = await job.whole_document() if ranks else job.document()
                pause = {"Poll-After": str(len(self._gate.monitor.jobs) // _POLLS_PER_S)}
                await _answer(send, 200, document.encoded(ranks), pause)
            else:
                body = await _read_body(headers, receive, SMALL_BODY, "")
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
        self, job_id: str, method: str, headers: dict[str, str], receive: Receive
    ) -> bytes:
        if method != "POST":
            raise Refusal(405, "reports are sent with POST", {"Allow": "POST"})
        monitor = self._gate.monitor
        limit = monitor.settings.limits.report_bytes
        try:
            caller = await self._gate.identify(method, headers)
            caller.need("report")
            if caller.job not in (None, job_id):
                raise Refusal(403, "this token is for another job")
            if not _is_job_id(job_id):
                raise Refusal(422, "a job id is 1 to 128 letters, digits, dots, dashes or _")
            body = await _read_body(headers, receive, limit, " (limits.report_bytes)")
            await self._await_turn(monitor.jobs.get(job_id))
            report, size = read_report(body, headers.get("content-encoding", "").lower(), limit)
            return msgspec.json.encode(await monitor.receive(job_id, caller.owner, report, size))
        except Refusal as refusal:
            monitor.counts[_REFUSED_AS.get(refusal.status, "malformed")] += 1
            raise


async def _read_body(headers: dict[str, str], receive: Receive, limit: int, setting: str) -> bytes:
    """Refuses a body by its declared length, or else as soon as it has grown too long."""
    chunks: list[bytes] = []
    size = 0
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_BODY_AWAITED_S):
            while max(size, int(headers.get("content-length", 0))) <= limit:
                message = await receive()
                if message["type"] != "http.request":
                    raise TimeoutError
                chunks.append(message.get("body", b""))
                size += len(chunks[-1])
                if size <= limit and not message.get("more_body"):
                    return b"".join(chunks)
            raise Refusal(413, f"the body may be {limit} bytes long{setting}")
    raise Refusal(400, "the request was cut short")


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
