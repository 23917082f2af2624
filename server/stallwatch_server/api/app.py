"""Puts the routes together, and turns every refusal into one kind of answer."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from stallwatch_server.api import health, incidents, jobs, reports, silences
from stallwatch_server.api.common import problems
from stallwatch_server.api.gate import Gate
from stallwatch_server.config.errors import Refusal
from stallwatch_server.text.words import printable
from stallwatch_server.web import files, views


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema is None:
            self.version = version("stallwatch")
            reports.describe_in(super().openapi())
        return super().openapi()


def _answer(status: int, reason: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"detail": printable(reason)}, status, headers)


def create_app(gate: Gate) -> FastAPI:
    # The interactive documentation would load its scripts from another site.
    app = _Api(title="stallwatch", docs_url=None, redoc_url=None, redirect_slashes=False)
    app.state.gate = gate
    for module in (jobs, incidents, silences, health, views, files):
        app.include_router(module.router, responses=problems(400, 401, 403, 413, 422, 429, 503))

    @app.exception_handler(Refusal)
    async def refuse(_: Request, refusal: Refusal) -> Response:
        return _answer(refusal.status, str(refusal), refusal.headers)

    @app.exception_handler(RequestValidationError)
    async def refuse_invalid(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        return _answer(422, f"{'.'.join(map(str, first['loc']))[:200]}: {first['msg']}")

    return app
