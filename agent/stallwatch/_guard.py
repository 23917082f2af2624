"""A fault in the probe switches one hook off. The job goes on."""

from __future__ import annotations

import sys

from stallwatch._layout import HOOK_OVERFLOWED
from stallwatch._record import RecordFull, record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Literal, TypeVar

    Result = TypeVar("Result")

_MOST_REMARKS = 6
_remarks: dict[str, list[str]] = {"blind": [], "notes": [], "off": []}


def _remark(kind: str, text: str) -> None:
    remarks = _remarks[kind]
    text = text.encode("ascii", "replace").decode()[:240]
    if text not in remarks and len(remarks) < _MOST_REMARKS:
        remarks.append(text)
        try:  # noqa: SIM105 - contextlib is slow to import
            record.state(**{kind: remarks})
        except RecordFull:
            pass


def blind(why: str) -> None:
    """Some communication may go unseen from now on, so nothing can be proven."""
    _remark("blind", why)


def note(what: str) -> None:
    """Something other than communication is not watched."""
    _remark("notes", what)


def message_of(error: BaseException) -> str:
    """Its text, without secrets. Empty where it has none that can be read."""
    try:
        from stallwatch._secrets import redact

        return redact(str(error))
    except Exception:
        return ""


class Hook:
    """The switch of one thing that the probe watches.

    ``counts`` names the counters that stand still once it is off, which then mean nothing.
    """

    def __init__(self, name: str, counts: Literal["communication", "steps"] | None) -> None:
        self.name = name
        self.on = True
        self._counts = counts

    def fail(self, error: Exception) -> None:
        self.on = False
        if self._counts:
            _remark("off", self._counts)
        is_expected = isinstance(error, (RecordFull, OSError))
        preamble = "" if is_expected else f"the probe failed with {type(error).__name__}: "
        tell = blind if self._counts == "communication" else note
        tell(f"{self.name}: {preamble}{message_of(error)}")

    def attempt(self, bookkeeping: Callable[..., Result], *arguments: Any) -> Result | None:
        """Run the probe's own work, never the job's. An interrupt passes through."""
        if self.on:
            try:
                return bookkeeping(*arguments)
            except RecursionError:
                # The job is at its own limit, and there is no stack left to say so with.
                self.on = False
                record.words[HOOK_OVERFLOWED] = 1
                if sys.version_info < (3, 10):  # It aborts a job that goes deeper after this.
                    raise
            except Exception as error:
                self.fail(error)
        return None


def hide_wrapper(error: BaseException) -> None:
    """Take the frame that caught ``error`` out of its traceback, before a bare ``raise``.

    Python 3.10 and older put it back.
    """
    if error.__traceback__ is not None:
        error.__traceback__ = error.__traceback__.tb_next
