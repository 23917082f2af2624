"""Tells the user of mistakes and other news, on stderr and in the log."""

import contextlib
import logging
import math
import os
import stat
import sys
import time
from collections.abc import Iterable

from stallwatch_server.text.words import printable

_log = logging.getLogger(__name__)
_log.addHandler(logging.NullHandler())  # Or logging would say it again.
_told: set[str] = set()
_ONE_BREATH_S = 0.05
_said_at: float | None = None
"""``None`` until a job writes to the same place."""


def share_output() -> None:
    """From now on, begin on a new line: the job may have left one open, as progress bars do."""
    global _said_at
    _said_at = -math.inf


def _needs_new_line(is_notice: bool) -> bool:
    """Only a file shows how its last line ends. A pipe gets an empty line only for a notice."""
    if _said_at is None:
        return False
    status = os.fstat(2)
    if stat.S_ISREG(status.st_mode):
        with contextlib.suppress(OSError), open("/proc/self/fd/2", "rb", buffering=0) as file:
            return os.pread(file.fileno(), 1, max(status.st_size - 1, 0)) not in (b"", b"\n")
    return (is_notice or os.isatty(2)) and time.monotonic() - _said_at > _ONE_BREATH_S


def say(text: str, is_notice: bool = False) -> None:
    """Write to stderr, which may be closed or full without that being the job's problem."""
    global _said_at
    with contextlib.suppress(OSError, ValueError, AttributeError):
        start = "\n" if _needs_new_line(is_notice) else ""
        os.write(2, f"{start}{text}\n".encode(sys.stderr.encoding, "replace"))
        _said_at = _said_at and time.monotonic()


def tell(text: str) -> None:
    """Say one line and log it, with the error being handled but without a link's token."""
    error = sys.exception()
    level = logging.WARNING if error else logging.INFO
    _log.log(level, "%s", text.partition("?token=")[0], exc_info=error)
    say(f"stallwatch: {printable(text)}")


def tell_once(text: str, topic: str = "") -> None:
    if (topic or text) not in _told:
        _told.add(topic or text)
        tell(text)


def did_you_mean(word: str, known: Iterable[str], otherwise_see: str) -> str:
    import difflib  # Only a mistake should pay for loading it.

    close = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"See {otherwise_see}."
