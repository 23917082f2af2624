"""Lets a backend's threads release their last operations before the job tears them down.

Releasing a tensor that Python has seen takes the GIL, and the probe's kernel shows Python the
tensors that C++ made. A thread that asks for the GIL while the interpreter finalizes aborts the
process. One that asks while its group's destructor holds the GIL hangs it.
"""

from __future__ import annotations

import os
import time

from stallwatch._guard import Hook, Invocation
from stallwatch._hooks.torch_compiler import uncompiled
from stallwatch._types import Steps

HOOK = Hook("the threads of torch.distributed", mark=uncompiled)
_TASKS = "/proc/self/task"
_MOST_SECONDS = 1.0
_PAUSE_SECONDS = 0.0005

_workers: set[str] = set()
os.register_at_fork(after_in_child=_workers.clear)


def note_new_threads(_: Invocation) -> Steps:
    """Remember the threads that appear during a call, since not every version names its own."""
    earlier = set(os.listdir(_TASKS))
    yield
    now = set(os.listdir(_TASKS))
    _workers.intersection_update(now)
    _workers.update(now - earlier)


def _is_busy(thread: str) -> bool:
    """Say whether a thread runs. Reading gives up the GIL, so one that waited for it does."""
    try:
        with open(f"{_TASKS}/{thread}/stat", "rb") as stat:
            return stat.read().rpartition(b") ")[2].startswith((b"R", b"D"))
    except OSError:  # It has ended.
        return False


def wait_until_idle() -> None:
    """Wait until the threads are idle twice in a row, since one may wake another."""
    deadline = time.monotonic() + _MOST_SECONDS
    quiet_looks = 0
    while quiet_looks < 2 and time.monotonic() < deadline:
        if any(map(_is_busy, tuple(_workers))):
            quiet_looks = 0
            time.sleep(_PAUSE_SECONDS)
        else:
            quiet_looks += 1
