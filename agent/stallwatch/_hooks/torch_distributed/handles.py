"""Shows waits on the handles that operations return to Python.

A handle keeps its tensors alive, so it is only ever held weakly.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref

from stallwatch import _ending, _waits
from stallwatch._guard import Invocation
from stallwatch._hooks.torch_compiler import uncompiled
from stallwatch._hooks.torch_distributed import device
from stallwatch._hooks.torch_distributed.groups import HOOK
from stallwatch._hooks.torch_distributed.operations import Submission
from stallwatch._layout import MORE_TARGETS
from stallwatch._types import Any, Sequence, Steps


class _Thread(threading.local):
    collected: list[Submission] | None = None
    """What has been submitted since this thread entered a process group's method."""


_thread = _Thread()
_handles: dict[int, tuple[weakref.ref[Any], Sequence[Submission]]] = {}
os.register_at_fork(after_in_child=_handles.clear)


def collect(submission: Submission) -> bool:
    """Keep a submission for the handle that Python is about to get. False if C++ made it."""
    collected = _thread.collected
    if collected is not None:
        collected.append(submission)
    return collected is not None


def attach(handle: Any, submissions: Sequence[Submission]) -> None:
    key = id(handle)
    _handles[key] = weakref.ref(handle, functools.partial(_dropped, key)), submissions


def _dropped(key: int, _: object) -> None:
    for submission in _handles.pop(key, (None, ()))[1]:
        HOOK.attempt(submission.stop_tracking)


def submissions_of(handle: Any) -> Sequence[Submission]:
    return _handles.get(id(handle), (None, ()))[1]


def begin_wait(submissions: Sequence[Submission]) -> int | None:
    targets = [each.target for each in submissions if not each.is_complete]
    return _waits.begin(targets[0], targets[1:][-MORE_TARGETS:]) if targets else None


def complete(submissions: Sequence[Submission]) -> None:
    for submission in submissions:
        submission.complete()


def wait_for(submissions: Sequence[Submission], invocation: Invocation) -> Steps:
    """Show the thread as waiting during a call that returns when ``submissions`` are complete."""
    began = begin_wait(submissions)
    yield
    if began:
        _waits.end(began)
    if invocation.error is None:
        complete(submissions)
    elif submissions:
        _ending.raised_by_framework(invocation.error)


def _collect(invocation: Invocation) -> Steps:
    """Attach what a method submits to the handle that it returns."""
    outer = _thread.collected
    collected = _thread.collected = []
    yield
    _thread.collected = outer
    if outer is not None:
        outer.extend(collected)
    if collected and invocation.result is not None:
        attach(invocation.result, collected)


def _end_coalescing(invocation: Invocation) -> Steps:
    device.coalesce(False)
    return _collect(invocation)


def _wait(invocation: Invocation) -> Steps:
    submissions = submissions_of(invocation.args[0])
    if submissions and (len(invocation.args) > 1 or invocation.kwargs):
        submissions[0].call.group.mark_inexact()  # A job that sets a timeout may have a way out.
    return wait_for(submissions, invocation)


def _poll(invocation: Invocation) -> Steps:
    yield
    if invocation.result:
        complete(submissions_of(invocation.args[0]))


def _returns_work(method: object) -> bool:
    """Say whether a method returns a ``Work``, by the signatures in pybind11's docstring."""
    lines = str(getattr(method, "__doc__", "")).splitlines()
    return callable(method) and any(line.rpartition(" -> ")[2].endswith("Work") for line in lines)


def install(torch: Any) -> None:
    group_type, work_type = torch.distributed.ProcessGroup, torch._C._distributed_c10d.Work
    HOOK.wrap(group_type, "_start_coalescing", lambda _: device.coalesce(True))
    HOOK.wrap(group_type, "_end_coalescing", _end_coalescing)
    for name, method in list(vars(group_type).items()):
        if _returns_work(method) and not isinstance(method, (staticmethod, type)):
            HOOK.wrap(group_type, name, _collect)
    for name in ("_run_comm_hook", "_run_allreduce_hook"):  # How Join shadows DDP's buckets.
        HOOK.wrap(torch.distributed.Reducer, name, _collect)
    uncompiled(_dropped)
    HOOK.wrap(work_type, "wait", _wait)
    HOOK.wrap(work_type, "is_completed", _poll)
    HOOK.wrap(torch._C.Future, "wait", _wait)
