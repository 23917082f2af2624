"""Runs the probe's own work under a guard: a fault switches one hook off, and the job goes on."""

from __future__ import annotations

import sys

from stallwatch._layout import HOOK_OVERFLOWED
from stallwatch._log import log
from stallwatch._record import RecordFull, record
from stallwatch._replacing import hide_probe_frames, replace
from stallwatch._types import TYPE_CHECKING, Any, Callable, FrameType, Function, Steps

if TYPE_CHECKING:
    from typing import Literal, TypeVar

    Result = TypeVar("Result")
    Interceptor = Callable[["Invocation"], Steps | None]

_MOST_REPORTED = 6
_reported: dict[str, list[str]] = {"blind": [], "notes": [], "off": []}


def _report(kind: str, text: str) -> None:
    reported = _reported[kind]
    text = text.encode("ascii", "replace").decode()[:240]
    if text not in reported and len(reported) < _MOST_REPORTED:
        reported.append(text)
        try:
            record.state(**{kind: reported})
        except RecordFull as error:
            log(str(error), "ERROR", error)


def blind(why: str) -> None:
    """Report that some communication may go unseen from now on, so nothing can be proven."""
    log(why, "WARNING")
    _report("blind", why)


def note(what: str) -> None:
    """Report that something other than communication is not watched."""
    log(what, "WARNING")
    _report("notes", what)


def message_of(error: BaseException) -> str:
    """Return an error's text without secrets, or "" if it cannot be read."""
    try:
        from stallwatch._secrets import redact  # It imports re, which is slow.

        return redact(str(error))
    except Exception:
        return ""


class Invocation:
    """One call that a hook intercepts: its arguments, its caller's frame, and how it ended."""

    __slots__ = ("args", "error", "frame", "kwargs", "result")
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    frame: FrameType | None
    result: Any
    error: BaseException | None

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if len(self.args) > position else self.kwargs.get(name, default)


class Hook:
    """One thing that the probe watches, with the switch that a fault turns off.

    ``counts`` names the counters that stand still once it is off, which then mean nothing.
    ``mark`` is applied to each of its wrappers, to keep a framework's compiler out of them.
    """

    def __init__(
        self,
        name: str,
        counts: Literal["communication", "steps"] | None = None,
        mark: Callable[[Function], Function] = lambda wrapper: wrapper,
    ) -> None:
        self.name = name
        self.on = True
        self.counts = counts
        self._mark = mark

    def fail(self, error: Exception) -> None:
        """Switch the hook off, and say why in the record and the log."""
        self.on = False
        if isinstance(error, RecursionError):
            # The job is at its own limit, and there is no stack left to say more with.
            record.words[HOOK_OVERFLOWED] = 1
            if sys.version_info < (3, 10):  # It aborts a job that goes deeper after this.
                raise error
            return
        is_expected = isinstance(error, (RecordFull, OSError))
        preamble = "" if is_expected else f"the probe failed with {type(error).__name__}: "
        why = f"{self.name}: {preamble}{message_of(error)}"
        log(f"switched off {why}", "ERROR", error)
        if self.counts:
            _report("off", self.counts)
        _report("blind" if self.counts == "communication" else "notes", why)

    def attempt(self, bookkeeping: Callable[..., Result], *arguments: Any) -> Result | None:
        """Run the probe's own work, never the job's. An interrupt passes through."""
        if self.on:
            try:
                return bookkeeping(*arguments)
            except Exception as error:
                self.fail(error)
        return None

    def intercept(self, real: Function, interceptor: Interceptor) -> Function:
        """Return a wrapper of ``real`` that runs ``interceptor`` around each call, guarded.

        A plain function runs before the call. A generator runs up to its ``yield`` before it, and
        on from there after it, when the ``Invocation`` holds the result or the error.
        """

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            invocation = Invocation()  # Calling an __init__ would add a third to the cost.
            invocation.args, invocation.kwargs = args, kwargs
            steps = invocation.result = invocation.error = None
            try:
                invocation.frame = sys._getframe(1)
            except ValueError:  # C code called it, with no Python above.
                invocation.frame = None
            try:
                if self.on and (steps := interceptor(invocation)):
                    next(steps, None)
            except Exception as error:
                self.fail(error)
            try:
                invocation.result = real(*args, **kwargs) if kwargs else real(*args)
                return invocation.result
            except BaseException as error:
                invocation.error = error
                hide_probe_frames(error)
                raise
            finally:
                try:
                    if steps and self.on:
                        next(steps, None)
                except Exception as error:
                    self.fail(error)
                finally:
                    invocation.error = None  # Its traceback leads back to this frame.

        return self._mark(wrapper)

    def wrap(self, owner: Any, name: str, interceptor: Interceptor) -> None:
        """Intercept the calls of a module's function or of a class's method."""
        replace(owner, name, lambda real: self.intercept(real, interceptor))
