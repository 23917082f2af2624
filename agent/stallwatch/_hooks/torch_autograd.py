"""On a GPU, autograd runs its hooks on its own threads, whose stacks hold none of the job's lines.

They are given the line that called ``backward``. Asking Python for that thread's stack would take
a lock with which the job can deadlock.
"""

from __future__ import annotations

import os
import sys

from stallwatch._guard import Hook
from stallwatch._hooks.torch_compiler import run_as_written
from stallwatch._replacing import around, replace
from stallwatch._sites import acted_for

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

    from stallwatch._replacing import Arguments, Options

HOOK = Hook("the line of backward()", None)
os.register_at_fork(after_in_child=acted_for.clear)


def _enter(arguments: Arguments, options: Options, frame: FrameType | None) -> FrameType | None:
    if frame is not None:
        acted_for.append(frame)
    return frame


def _leave(frame: FrameType, *_: object) -> None:
    if frame in acted_for:
        acted_for.remove(frame)


def install() -> None:
    autograd = sys.modules["torch.autograd"]
    name = "_engine_run_backward" if hasattr(autograd, "_engine_run_backward") else "backward"
    replace(autograd, name, lambda real: run_as_written(around(HOOK, _enter, _leave)(real)))
