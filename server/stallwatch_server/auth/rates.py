"""Limits how often something may be asked."""

import time
from collections import Counter

from stallwatch_server.config.errors import Refusal

_WINDOW_S = 5


class RateLimit:
    """Counts in windows of a few seconds, which allows bursts and forgets callers by itself."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._window_ends = float("-inf")
        self._counts: Counter[str] = Counter()

    def spend(self, key: str, per_second: int) -> None:
        if (now := time.monotonic()) >= self._window_ends:
            self._window_ends = now + _WINDOW_S
            self._counts.clear()
        self._counts[key] += 1
        if self._counts[key] > per_second * _WINDOW_S:
            wait = int(self._window_ends - now) + 1
            reason = f"more than {per_second} {self._what} a second"
            raise Refusal(429, reason, {"Retry-After": str(wait)})

    def refund(self, key: str) -> None:
        if self._counts[key] > 0:
            self._counts[key] -= 1
