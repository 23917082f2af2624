"""How the script ended: with which exception, and asking for which status."""

from __future__ import annotations

import atexit
import builtins
import os
import sys
import time

from stallwatch._files import is_user_file, place
from stallwatch._guard import Hook, hide_wrapper
from stallwatch._record import record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable

HOOK = Hook("the end of the script", communicates=False)
_MOST_PROFILED_EVENTS = 5000
# The instructions that return, without the time that importing ``opcode`` takes.
_RETURNS = [function.__code__.co_code[-2] for function in (lambda: None, lambda value: value)]
_register = atexit.register

_main_frame: FrameType | None = None
_exit_status: int | None = None
_exit_site: int | None = None
_framework_error = ""
_has_ended = False


def raised_by_framework(error: BaseException) -> None:
    """Frameworks raise on healthy ranks when a peer goes away, so such errors blame nobody."""
    global _framework_error
    _framework_error = _message(error)


def _message(error: BaseException) -> str:
    try:
        from stallwatch._secrets import redact

        return redact(str(error)[:4000])[:400]
    except Exception:
        return ""


def _causes(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and len(chain) < 8:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def failed(error: BaseException) -> None:
    where = None
    traceback = error.__traceback__
    while traceback is not None:
        filename = traceback.tb_frame.f_code.co_filename
        if is_user_file(filename):
            where = place(filename, traceback.tb_lineno, os.getcwd())
        traceback = traceback.tb_next
    from stallwatch._waits import abandon_main_wait

    in_collective = abandon_main_wait() or (
        bool(_framework_error) and any(_message(e) == _framework_error for e in _causes(error))
    )
    failure = {
        "type": type(error).__name__[:80],
        "message": _message(error),
        "where": where and where[-200:],
        "in_collective": in_collective,
        "at_ns": time.monotonic_ns(),
    }
    record.state(failure=failure, asked_status=1)


def aborted(where: str) -> None:
    record.state(failure={"type": "Abort", "where": where[-200:], "at_ns": time.monotonic_ns()})


def status_of(code: object) -> int:
    return code & 0xFF if isinstance(code, int) else int(code is not None)


class _ExitWitness:
    """Rides on a ``SystemExit``. Only an uncaught one is dropped with no Python code running."""

    def __init__(self, code: object) -> None:
        self.status = status_of(code)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __del__(self) -> None:
        global _exit_status
        if sys._getframe().f_back is None:
            _exit_status = self.status


def _note_exit_site(frame: FrameType | None) -> None:
    global _exit_site
    if record.facts.get("framework"):
        from stallwatch._sites import site_of

        _exit_site = site_of(frame).number


def _witnessed(leave: Callable[..., Any]) -> Callable[..., Any]:
    def exit(*arguments: Any, **options: Any) -> None:
        try:
            leave(*arguments, **options)
        except SystemExit as request:
            request._witness = _ExitWitness(request.code)  # type: ignore[attr-defined]
            HOOK.attempt(_note_exit_site, sys._getframe().f_back)
            hide_wrapper(request)
            raise

    return exit


def find_main_frame() -> None:
    """Where the script's frame stopped tells a return from a bare ``raise SystemExit``."""
    global _main_frame
    frame: FrameType | None = sys._getframe() if _main_frame is None else None
    while frame is not None:
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            _main_frame = frame
        frame = frame.f_back


def _await_main_frame() -> None:
    """A script may import nothing new. Profiling ends at its first line, or after a moment."""
    events = iter(range(_MOST_PROFILED_EVENTS))

    def profile(frame: FrameType, event: str, _: object) -> None:
        if frame.f_globals.get("__name__") == "__main__" or next(events, None) is None:
            sys.setprofile(None)
            find_main_frame()

    if sys.getprofile() is None:
        sys.setprofile(profile)


def _main_returned() -> bool:
    return _main_frame is not None and _main_frame.f_code.co_code[_main_frame.f_lasti] in _RETURNS


def _outliving_threads() -> list[str]:
    threading = sys.modules.get("threading")
    if threading is None:
        return []
    names = {each.name[:40] for each in threading.enumerate() if not each.daemon}
    return sorted(names - {threading.main_thread().name})[:8]


def script_ended() -> None:
    global _main_frame, _has_ended
    _has_ended = True
    if "asked_status" not in record.facts:
        error = getattr(sys, "last_value", None)
        if _main_returned():
            record.state(asked_status=0)
        elif _exit_status is not None:
            record.state(asked_status=_exit_status, exit_site=_exit_site)
        elif error is not None:
            failed(error)
    _main_frame = None
    record.state(stage="script_ended", outliving=_outliving_threads())


def _before_exit_handlers() -> None:
    if not _has_ended:
        HOOK.attempt(script_ended)


def _register_behind_ours(handler: Any, /, *arguments: Any, **options: Any) -> Any:
    """The last to be registered runs first."""
    _register(handler, *arguments, **options)
    _register(_before_exit_handlers)
    return handler


def leave_atexit_alone() -> None:
    if atexit.register is _register_behind_ours:
        atexit.register = _register


def _finalizing() -> None:
    record.state(stage="finalizing")


def watch_ending() -> None:
    """Importing ``threading`` would double the probe's start, so atexit serves until then."""
    _register(HOOK.attempt, _finalizing)
    _register(_before_exit_handlers)
    atexit.register = _register_behind_ours
    _await_main_frame()
    sys.exit = _witnessed(sys.exit)
    quitter = type(getattr(builtins, "exit", None))
    if quitter.__name__ == "Quitter":
        quitter.__call__ = _witnessed(quitter.__call__)  # type: ignore[method-assign]
