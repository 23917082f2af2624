"""Gives autograd's own threads the line and the thread that called ``backward``.

On a GPU, autograd runs its hooks there. Asking Python for the calling thread's stack would take a
lock with which the job can deadlock.
"""

from __future__ import annotations

import os
import sys

from stallwatch._guard import Hook, Invocation
from stallwatch._hooks.torch_compiler import run_as_written
from stallwatch._sites import backward_callers
from stallwatch._types import Callable, Steps
from stallwatch._waits import lend_slot

HOOK = Hook("the line of backward()", mark=run_as_written)
after_backward: list[Callable[[Invocation], None]] = []
"""Each is called when a backward pass ends that is inside no other."""
os.register_at_fork(after_in_child=backward_callers.clear)


def _backward(invocation: Invocation) -> Steps:
    if (frame := invocation.frame) is not None:
        lend_slot()
        backward_callers.append(frame)
        yield
        if frame in backward_callers:
            backward_callers.remove(frame)
        if not backward_callers:
            for listener in after_backward:
                listener(invocation)


def install() -> None:
    autograd = sys.modules["torch.autograd"]
    name = "_engine_run_backward" if hasattr(autograd, "_engine_run_backward") else "backward"
    HOOK.wrap(autograd, name, _backward)
