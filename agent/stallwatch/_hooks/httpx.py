"""Records the answers that httpx gets, as do the clients of hubs and inference servers."""

from __future__ import annotations

from stallwatch import _output
from stallwatch._guard import Invocation
from stallwatch._types import Any

HOOK = _output.HOOK


def _make_response(invocation: Invocation) -> None:
    _output.answered(invocation.argument(1, "status_code"))


def install(models: Any) -> None:
    HOOK.wrap(models.Response, "__init__", _make_response)
