"""Sets up the server's log file. What is logged at DEBUG goes there and not to the terminal."""

import functools
import logging
import math
import time
from collections.abc import Hashable
from pathlib import Path

from stallwatch_agent.wire.log_file import start_log

_REPEATED_AFTER_S = 600


def open_log(path: Path | str | None) -> None:
    start_log(path, "server")
    if path:
        for handler in logging.getLogger().handlers:
            handler.setLevel(logging.INFO)
        own = logging.getLogger("stallwatch_server")
        own.setLevel(logging.DEBUG)
        for library in ("asyncio", "uvicorn.error"):  # They log the errors that they swallow.
            logging.getLogger(library).handlers += own.handlers


def is_news(*key: Hashable) -> bool:
    """Whether this is the first such event for some minutes, and so worth a line."""
    logged_at, now = _logged_at(*key), time.monotonic()
    if now - logged_at[0] < _REPEATED_AFTER_S:
        return False
    logged_at[0] = now
    return True


@functools.lru_cache(maxsize=16384)
def _logged_at(*_: Hashable) -> list[float]:
    return [-math.inf]
