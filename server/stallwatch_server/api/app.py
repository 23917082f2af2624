"""Puts the routes together, and turns every refusal into one kind of answer."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stallwatch_server.access import Access
from stallwatch_server.api import health, incidents, jobs, reports, silences
from stallwatch_server.api.common import Service, problems
from stallwatch_server.errors import Refusal
from stallwatch_server.headlines import printable
from stallwatch_server.monitor import Monitor

_SMALL_BODY = 64 * 1024


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema is None:
            self.version = version("stallwatch")
            super().openapi()["components"]["schemas"].update(reports.wire_schemas())
        return super().openapi()


class _BodyLimit:
    """Refuses a body by its declared length, or else as soon as it has grown too long."""

    def __init__(self, app: ASGIApp, report_bytes: int) -> None:
        self._app = app
        self._report_bytes = report_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_report = scope["path"].endswith("/reports")
        limit = self._report_bytes if is_report else _SMALL_BODY
        declared = int(dict(scope["headers"]).get(b"content-length", 0))
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            if declared <= limit:
                message = await receive()
                received += len(message.get("body", b""))
                if received <= limit:
                    return message
            setting = " (limits.report_bytes)" if is_report else ""
            raise Refusal(413, f"the body may be {limit} bytes long{setting}")

        await self._app(scope, receive_within_limit, send)


def _answer(status: int, reason: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"detail": printable(reason)}, status, headers)


def create_app(monitor: Monitor, access: Access) -> FastAPI:
    # The interactive documentation would load its scripts from another site.
    app = _Api(title="stallwatch", docs_url=None, redoc_url=None, redirect_slashes=False)
    app.state.service = Service(monitor, access)
    app.add_middleware(_BodyLimit, report_bytes=monitor.settings.limits.report_bytes)
    for module in (reports, jobs, incidents, silences, health):
        app.include_router(module.router, responses=problems(400, 401, 403, 413, 422, 429, 503))

    @app.exception_handler(Refusal)
    async def refuse(_: Request, refusal: Refusal) -> Response:
        return _answer(refusal.status, str(refusal), refusal.headers)

    @app.exception_handler(400)
    async def refuse_body(_: Request, error: Exception) -> Response:
        # FastAPI wraps whatever is raised while it reads a body.
        if isinstance(cause := error.__cause__, Refusal):
            return _answer(cause.status, str(cause))
        return _answer(400, "the body cannot be read as JSON")

    @app.exception_handler(RequestValidationError)
    async def refuse_invalid(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        return _answer(422, f"{'.'.join(map(str, first['loc']))[:200]}: {first['msg']}")

    @app.exception_handler(ClientDisconnect)
    async def ignore(_: Request, error: ClientDisconnect) -> Response:
        return _answer(400, "the request was cut short")

    return app
