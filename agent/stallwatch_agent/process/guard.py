"""Keeps an error in one source of evidence from costing the others, and logs it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

_MOST_LOGGED = 256
_logged: set[tuple[str, type]] = set()


def log_error(module: str, what: str, error: BaseException) -> None:
    """Log a swallowed error with its traceback, once, where there is a log."""
    logger, key = logging.getLogger(module), (what, type(error))
    if logger.hasHandlers() and key not in _logged and len(_logged) < _MOST_LOGGED:
        _logged.add(key)
        logger.warning("%s failed", what, exc_info=error)


@contextmanager
def guarded(module: str, what: str, problems: set[str]) -> Iterator[None]:
    """Run one source. If it raises, log that and add it to ``problems``, for the report."""
    try:
        yield
    except Exception as error:
        log_error(module, what, error)
        problems.add(f"{what} failed: {error!r}")
