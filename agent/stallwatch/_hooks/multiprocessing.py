"""Records how a rank ends that a script spawns itself: multiprocessing catches what it raises."""

from __future__ import annotations

from stallwatch import _ending
from stallwatch._guard import Hook, Invocation
from stallwatch._record import record
from stallwatch._types import Any, Steps

HOOK = Hook("multiprocessing")


def _run(invocation: Invocation) -> Steps:
    yield
    error = invocation.error
    if error is None:
        record.state(asked_status=0)
    elif isinstance(error, SystemExit):
        status = _ending.status_of(error.code)
        if status and error.__context__ is not None:
            _ending.failed(error.__context__)  # As torch.multiprocessing.spawn ends a failed rank.
        record.state(asked_status=status)
    else:
        _ending.failed(error)


def install(module: Any) -> None:
    def run(invocation: Invocation) -> Steps | None:
        return _run(invocation) if module.current_process() is invocation.args[0] else None

    HOOK.wrap(module.BaseProcess, "run", run)
