"""Records the errors that end threads, and the script's end before Python joins its threads."""

from stallwatch import _ending
from stallwatch._replacing import replace
from stallwatch._types import Function

HOOK = _ending.HOOK


def _watch_errors(make_handler: Function) -> Function:
    """Wrap each thread's own handler, since the job may replace ``threading.excepthook``."""
    return lambda: HOOK.intercept(make_handler(), _ending.thread_failed)


def install(threading: object) -> None:
    HOOK.wrap(threading, "_shutdown", lambda _: _ending.script_ended())
    if hasattr(threading, "_make_invoke_excepthook"):
        replace(threading, "_make_invoke_excepthook", _watch_errors)
