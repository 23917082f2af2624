"""Ranks that a script spawns itself: multiprocessing catches what they raise."""

from __future__ import annotations

from stallwatch import _ending
from stallwatch._guard import Hook
from stallwatch._record import record
from stallwatch._replacing import around, replace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HOOK = Hook("multiprocessing", None)


def _ended(_: bool, result: None, error: BaseException | None) -> None:
    if not isinstance(error, SystemExit):
        return record.state(asked_status=0) if error is None else _ending.failed(error)
    status = _ending.status_of(error.code)
    if status and error.__context__ is not None:
        _ending.failed(error.__context__)  # As torch.multiprocessing.spawn ends a failed rank.
    return record.state(asked_status=status)


def install(module: Any) -> None:
    def is_this_process(arguments: Any, *_: object) -> bool | None:
        return module.current_process() is arguments[0] or None

    replace(module.BaseProcess, "run", around(HOOK, is_this_process, _ended))
