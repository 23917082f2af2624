"""Keeps a text up to date: in place on a terminal, and as a log of its changes elsewhere."""

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator

from stallwatch_agent.errors import UserError
from stallwatch_server.text.words import printable

_REFRESH_S = 2.0
_REST_FACTOR = 4
"""A slow answer means a busy server, whose first duty is to page."""


def follow(describe: Callable[[], str], as_log: bool = False) -> None:
    """Show the text until Ctrl-C. Only the first ``describe`` may end it with an error."""
    is_screen = sys.stdout.isatty() and os.environ.get("TERM") != "dumb" and not as_log
    with contextlib.suppress(KeyboardInterrupt):
        (_draw if is_screen else _log)(_readings(describe))


def _readings(describe: Callable[[], str]) -> Iterator[tuple[str, str | None]]:
    """Yield the latest text, and why it is not up to date."""
    text, problem, took_s = describe(), None, 0.0
    while True:
        yield text, problem
        time.sleep(_REFRESH_S if problem else max(_REFRESH_S, _REST_FACTOR * took_s))
        began = time.monotonic()
        try:
            text, problem = describe(), None
        except UserError as error:
            problem = printable(str(error))
        took_s = time.monotonic() - began


def _log(readings: Iterator[tuple[str, str | None]]) -> None:
    last = None
    for reading in readings:
        text, problem = reading
        if reading != last and problem:
            print(f"stallwatch: {problem}", file=sys.stderr)
        elif reading != last:
            print(text, flush=True)
        last = reading


def _draw(readings: Iterator[tuple[str, str | None]]) -> None:
    heard_at = ""
    for text, problem in readings:
        heard_at = heard_at if problem else time.strftime("%X")
        footer = f"NOT LIVE since {heard_at}: {problem}" if problem else f"{heard_at}  Ctrl-C quits"
        lines = text.splitlines()
        room = max(3, shutil.get_terminal_size().lines - 2)
        if len(lines) > room:
            lines[room - 1 :] = [f"and {len(lines) - room + 1} more"]
        # Home, no wrapping, and each line cleared before it is written. No mode outlasts the
        # write, so the terminal is sound however this process ends.
        screen = "".join(f"\x1b[K{line}\n" for line in (*lines, footer))
        sys.stdout.write(f"\x1b[H\x1b[?7l{screen}\x1b[J\x1b[?7h")
        sys.stdout.flush()
