"""Records the answers that urllib, requests and boto3 get."""

from __future__ import annotations

from stallwatch import _output
from stallwatch._guard import Invocation
from stallwatch._types import Any, Steps

HOOK = _output.HOOK


def _begin(invocation: Invocation) -> Steps:
    yield
    _output.answered(getattr(invocation.argument(0, "self"), "status", None))


def install(client: Any) -> None:
    HOOK.wrap(client.HTTPResponse, "begin", _begin)
