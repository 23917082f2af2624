"""Records the error of a pool's task, for as long as the job has not asked its future for it."""

from __future__ import annotations

from stallwatch import _ending, _threads
from stallwatch._guard import Hook, Invocation
from stallwatch._types import Any, Steps

HOOK = Hook("the errors in futures")
_unread: int | None = None
"""The id of the future whose error is on record."""


def _set_exception(invocation: Invocation) -> None:
    global _unread
    error, thread = invocation.argument(1, "exception"), _threads.side_thread()
    if thread is not None and isinstance(error, Exception):
        _unread = id(invocation.args[0])
        _ending.task_failed(error, thread.name)


def _read(invocation: Invocation) -> None:
    global _unread
    if _unread == id(invocation.args[0]):
        _unread = None
        _ending.task_error_was_read()


def _read_afterwards(invocation: Invocation) -> Steps:
    yield
    _read(invocation)


def install(base: Any) -> None:
    HOOK.wrap(base.Future, "set_exception", _set_exception)
    HOOK.wrap(base.Future, "_Future__get_result", _read)
    HOOK.wrap(base.Future, "exception", _read_afterwards)
