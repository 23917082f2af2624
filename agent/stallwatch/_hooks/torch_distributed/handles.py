"""Waits on the handles that operations return to Python.

A handle keeps its tensors alive, so it is only ever held weakly.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref

from stallwatch import _ending, _waits
from stallwatch._guard import hide_wrapper
from stallwatch._hooks.torch_compiler import uncompiled
from stallwatch._hooks.torch_distributed import device
from stallwatch._hooks.torch_distributed.patching import HOOK, replace
from stallwatch._layout import MORE_TARGETS
from stallwatch._replacing import around

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Sequence

    from stallwatch._hooks.torch_distributed.operations import Submission
    from stallwatch._replacing import Arguments, Function


class _Thread(threading.local):
    collected: list[Submission] | None = None
    """What has been submitted since this thread entered a process group's method."""


_thread = _Thread()
_handles: dict[int, tuple[weakref.ref[Any], Sequence[Submission]]] = {}
os.register_at_fork(after_in_child=_handles.clear)


def collect(submission: Submission) -> bool:
    """Say whether Python made it, and so is about to be given its handle."""
    collected = _thread.collected
    if collected is not None:
        collected.append(submission)
    return collected is not None


def attach(handle: Any, submissions: Sequence[Submission]) -> None:
    key = id(handle)
    _handles[key] = weakref.ref(handle, functools.partial(_dropped, key)), submissions


def _dropped(key: int, _: object) -> None:
    for submission in _handles.pop(key, (None, ()))[1]:
        HOOK.attempt(submission.lose_sight)


def submissions_of(handle: Any) -> Sequence[Submission]:
    return _handles.get(id(handle), (None, ()))[1]


def begin_wait(submissions: Sequence[Submission]) -> int | None:
    targets = [each.target for each in submissions if not each.is_complete]
    return _waits.begin(targets[0], targets[1:][-MORE_TARGETS:]) if targets else None


def complete(submissions: Sequence[Submission]) -> None:
    for submission in submissions:
        submission.complete()


def wait_in(submissions: Sequence[Submission] | None, real: Function, *arguments: Any) -> Any:
    """Call ``real``, which returns when ``submissions`` are complete."""
    began = HOOK.attempt(begin_wait, submissions) if submissions else None
    try:
        result = real(*arguments)
    except BaseException as error:
        if submissions:
            _ending.raised_by_framework(error)
        hide_wrapper(error)
        raise
    finally:
        if began:
            HOOK.attempt(_waits.end, began)
    if began:
        HOOK.attempt(complete, submissions)
    return result


def _start_collecting(*_: object) -> tuple[list[Submission] | None, list[Submission]]:
    outer = _thread.collected
    collected = _thread.collected = []
    return outer, collected


def _hand_over(lists: Any, handle: Any, error: BaseException | None) -> None:
    outer, collected = lists
    _thread.collected = outer
    if outer is not None:
        outer.extend(collected)
    if collected and handle is not None:
        attach(handle, collected)


def watch_wait(real: Function) -> Function:
    def wait(self: Any, *arguments: Any, **options: Any) -> Any:
        submissions = submissions_of(self)
        try:
            if not (arguments or options):
                return wait_in(submissions, real, self)
            if submissions:
                submissions[0].call.group.doubt()  # A job that sets a timeout may have a way out.
            return wait_in(submissions, lambda: real(self, *arguments, **options))
        except BaseException as error:
            hide_wrapper(error)
            raise

    return wait


def _polled(arguments: Arguments, is_done: bool | None, error: BaseException | None) -> None:
    if is_done:
        complete(submissions_of(arguments[0]))


def _returns_work(method: object) -> bool:
    """pybind11 writes each overload's signature into the docstring."""
    lines = str(getattr(method, "__doc__", "")).splitlines()
    return callable(method) and any(line.rpartition(" -> ")[2].endswith("Work") for line in lines)


def install(torch: Any) -> None:
    group_type, work_type = torch.distributed.ProcessGroup, torch._C._distributed_c10d.Work
    collecting = around(HOOK, _start_collecting, _hand_over)
    closing = around(HOOK, lambda *_: device.coalesce(False))
    replace(group_type, "_end_coalescing", lambda real: closing(collecting(real)))
    for name, method in list(vars(group_type).items()):
        if _returns_work(method) and not isinstance(method, (staticmethod, type)):
            replace(group_type, name, collecting)
    for name in ("_run_comm_hook", "_run_allreduce_hook"):  # How Join shadows DDP's buckets.
        replace(torch.distributed.Reducer, name, collecting)
    replace(group_type, "_start_coalescing", around(HOOK, lambda *_: device.coalesce(True)))
    uncompiled(_dropped)
    replace(work_type, "wait", watch_wait)
    replace(work_type, "is_completed", around(HOOK, after=_polled))
