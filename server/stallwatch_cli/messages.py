"""Tells the user of mistakes and other news, on stderr and in the log."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterable

from stallwatch_server.text.words import printable

_log = logging.getLogger(__name__)
_log.addHandler(logging.NullHandler())  # Or logging would say it again.
_told: set[str] = set()


def say(text: str) -> None:
    """Write to stderr, which may be closed or full without that being the job's problem."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        os.write(2, f"{text}\n".encode(sys.stderr.encoding, "replace"))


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
