"""Reads the bodies of requests, within a limit for each and one for all together."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, MutableMapping
from typing import Any

from stallwatch_server.config.errors import Refusal

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]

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
        self, declared: int, receive: Receive, limit: int, setting: str = "", owner: str = ""
    ) -> AsyncIterator[bytes]:
        """Refuses a body by its declared length, or else as soon as it has grown too long."""
        body, counted = bytearray(), 0
        try:
            try:
                async with asyncio.timeout(_BODY_AWAITED_S):
                    message: Message = {"more_body": True}
                    while max(len(body), declared) <= limit and message.get("more_body"):
                        message = await receive()
                        if message["type"] != "http.request":
                            raise TimeoutError
                        body += message.get("body", b"")
                        if len(body) > SMALL_BODY:
                            self._held[owner] += len(body) - counted
                            counted = len(body)
                            self._check_room(owner)
            except TimeoutError:
                raise Refusal(400, "the request was cut short") from None
            if max(len(body), declared) > limit:
                raise Refusal(413, f"the body may be {limit} bytes long{setting}")
            whole = bytes(body)
            body.clear()
            yield whole
        finally:
            if counted:
                self._held -= Counter({owner: counted})

    def _check_room(self, owner: str) -> None:
        if self._held[owner] > self._room or self._held.total() > 2 * self._room:
            raise Refusal(503, "too many large reports are arriving at once", {"Retry-After": "2"})
