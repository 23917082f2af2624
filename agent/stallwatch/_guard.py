"""A fault in the probe switches one hook off. The job goes on."""

from __future__ import annotations

from stallwatch._record import RecordFull, record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, TypeVar

    Result = TypeVar("Result")

_MOST_REMARKS = 6
_remarks: dict[str, list[str]] = {"blind": [], "notes": []}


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


class Hook:
    """The switch of one thing that the probe watches."""

    def __init__(self, name: str, communicates: bool = True) -> None:
        self.name = name
        self.on = True
        self._tell = blind if communicates else note

    def fail(self, error: Exception) -> None:
        self.on = False
        if isinstance(error, (RecordFull, OSError)):
            self._tell(f"{self.name}: {error}")
        else:
            self._tell(f"{self.name}: the probe failed with {type(error).__name__}: {error}")

    def attempt(self, bookkeeping: Callable[..., Result], *arguments: Any) -> Result | None:
        """Run the probe's own work, never the job's. An interrupt passes through."""
        if self.on:
            try:
                return bookkeeping(*arguments)
            except Exception as error:
                self.fail(error)
        return None


def hide_wrapper(error: BaseException) -> None:
    """Take the frame that caught ``error`` out of its traceback, before a bare ``raise``."""
    if error.__traceback__ is not None:
        error.__traceback__ = error.__traceback__.tb_next
