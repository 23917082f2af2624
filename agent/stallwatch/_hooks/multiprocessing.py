"""Ranks that a script spawns itself: multiprocessing catches what they raise."""

from __future__ import annotations

import functools

from stallwatch import _ending
from stallwatch._guard import Hook, hide_wrapper
from stallwatch._record import record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HOOK = Hook("multiprocessing", communicates=False)


def _ended(error: BaseException | None) -> None:
    if not isinstance(error, SystemExit):
        return record.state(asked_status=0) if error is None else _ending.failed(error)
    status = _ending.status_of(error.code)
    if status and error.__context__ is not None:
        _ending.failed(error.__context__)  # As torch.multiprocessing.spawn ends a failed rank.
    return record.state(asked_status=status)


def install(module: Any) -> None:
    real_run = module.BaseProcess.run

    @functools.wraps(real_run)
    def run(self: Any) -> None:
        if module.current_process() is not self:
            real_run(self)
            return
        try:
            real_run(self)
        except BaseException as error:
            hide_wrapper(error)
            HOOK.attempt(_ended, error)
            raise
        HOOK.attempt(_ended, None)

    module.BaseProcess.run = run
