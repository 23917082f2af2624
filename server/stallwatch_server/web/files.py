"""Serves the page itself. It holds no data, so it needs no token."""

import functools
import hashlib
from importlib.resources import files

from fastapi import APIRouter, Request, Response

from stallwatch_server.config.errors import Refusal

router = APIRouter(include_in_schema=False)

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # Jobs choose most of the text on the page. Should any become markup, it can do nothing.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@functools.cache
def _contents() -> dict[str, bytes]:
    """Read once, so that an upgrade under a running server does not mix two versions."""
    folder = files("stallwatch_server.web") / "static"
    known = (file for file in folder.iterdir() if file.name.rpartition(".")[2] in _TYPES)
    return {file.name: file.read_bytes() for file in known}


@router.api_route("/static/{name}", methods=["GET", "HEAD"])
async def static_file(request: Request, name: str) -> Response:
    content = _contents().get(name)
    if content is None:
        raise Refusal(404, "the web page has no such file")
    headers = _HEADERS | {"ETag": f'"{hashlib.sha256(content).hexdigest()[:16]}"'}
    if request.headers.get("if-none-match") == headers["ETag"]:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_TYPES[name.rpartition(".")[2]])


@router.api_route("/", methods=["GET", "HEAD"])
async def index(request: Request) -> Response:
    return await static_file(request, "index.html")
