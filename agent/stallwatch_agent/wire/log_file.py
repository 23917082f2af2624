"""Writes the ``--log-file`` that all parts of stallwatch append to."""

import contextlib
import logging
import math
import os
from collections.abc import Iterator

_PACKAGES = ("stallwatch_agent", "stallwatch_server", "stallwatch_cli")
_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY
_ERROR_REPEATED_AFTER_S = 600.0


class _Appender(logging.Handler):
    """Appends each entry in one write, so that the lines of several processes do not mingle."""

    def __init__(self, path: str, part: str) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {part}[%(process)d]"))
        self._path = path
        self._latest: dict[object, tuple[str, float]] = {}

    def emit(self, record: logging.LogRecord) -> None:
        """Write an entry, unless its line of code has just said the same."""
        text, place = record.getMessage(), (record.pathname, record.lineno)
        said, said_at = self._latest.get(place, (None, 0.0))
        pause_s = _ERROR_REPEATED_AFTER_S if record.levelno >= logging.WARNING else math.inf
        if text == said and record.created - said_at < pause_s:
            return
        self._latest[place] = text, record.created
        head, newline, traceback = self.format(record).partition("\n")
        entry = f"{head} {_escaped(text)}{newline}{_escaped(traceback, keep=newline)}\n"
        with contextlib.suppress(OSError), open(os.open(self._path, _FLAGS, 0o600), "wb") as file:
            file.write(entry.encode())


def _escaped(text: str, keep: str = "") -> str:
    return "".join(c if c.isprintable() or c == keep else ascii(c)[1:-1] for c in text)


def start_log(path: str | os.PathLike[str] | None, part: str) -> None:
    """Send stallwatch's own log there, or nowhere. A file that cannot be written is left alone."""
    handler = _Appender(os.path.abspath(path), part) if path else logging.NullHandler()
    for logger in map(logging.getLogger, _PACKAGES):
        logger.addHandler(handler)
        if path:
            logger.setLevel(logging.INFO)


@contextlib.contextmanager
def swallowing(errors: type[Exception], what: str) -> Iterator[None]:
    """Carry on after such an error, and log it with its traceback."""
    try:
        yield
    except errors:
        logging.getLogger(__name__).warning("%s", what, exc_info=True, stacklevel=3)
