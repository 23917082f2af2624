"""Reads the bodies of requests, within a limit for each and one for all together."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator

from starlette.types import Receive

from stallwatch_server.config.errors import Refusal

SMALL_BODY = 64 * 1024
"""One of this size is always taken, so that large ones cannot shut out ordinary reports."""
_BODY_AWAITED_S = 30.0
_LARGEST_BODIES_HELD = 4
"""For one owner. All owners together may hold twice as many bytes."""


class Bodies:
    def __init__(self, largest: int) -> None:
        self._room = _LARGEST_BODIES_HELD * largest
        self._held: Counter[str] = Counter()

    @contextlib.asynccontextmanager
    async def reading(
        self, headers: dict[str, str], receive: Receive, limit: int, owner: str = ""
    ) -> AsyncIterator[bytes]:
        """Read a body, and refuse it by its declared length or as soon as it has grown too long."""
        body, counted, has_more = bytearray(), 0, True
        declared = int(headers.get("content-length", 0))
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_BODY_AWAITED_S):
                    while has_more and max(len(body), declared) <= limit:
                        if (message := await receive())["type"] != "http.request":
                            break
                        body += message.get("body", b"")
                        has_more = message.get("more_body", False)
                        if len(body) > SMALL_BODY:
                            self._held[owner] += len(body) - counted
                            counted = len(body)
                            self._check_room(owner)
            if max(len(body), declared) > limit:
                setting = " (limits.report_bytes)" if owner else ""
                raise Refusal(413, f"the body may be {limit} bytes long{setting}")
            if has_more:
                raise Refusal(400, "the request was cut short")
            whole = bytes(body)
            body.clear()
            yield whole
        finally:
            if counted:
                self._held -= Counter({owner: counted})

    def _check_room(self, owner: str) -> None:
        if self._held[owner] > self._room or self._held.total() > 2 * self._room:
            raise Refusal(503, "too many large reports are arriving at once", {"Retry-After": "2"})
