"""Shows waits that happen in C++: DDP's, and those of functional collectives."""

from __future__ import annotations

import os
import threading
from functools import partial

from stallwatch import _ending, _waits
from stallwatch._guard import Invocation
from stallwatch._hooks.torch_compiler import uncompiled
from stallwatch._hooks.torch_distributed import handles
from stallwatch._hooks.torch_distributed.groups import HOOK
from stallwatch._hooks.torch_distributed.operations import Submission, first_tensor
from stallwatch._types import Any, Function, Sequence, Steps

_MOST_UNAWAITED = 1024


class _Thread(threading.local):
    enclosed: list[Submission] | None = None
    """What a C++ function that waits for all its operations has submitted so far."""


_torch: Any = None
_thread = _Thread()
_by_storage: dict[int, Submission] = {}
_by_backward_pass: dict[int, list[Submission]] = {}
os.register_at_fork(after_in_child=_by_storage.clear)


def submitted(submission: Submission, outputs: Any) -> None:
    """Track an operation that C++ submitted, whose handle will not reach Python."""
    enclosed = _thread.enclosed
    if enclosed is not None:
        if enclosed:
            _waits.end(enclosed[-1].began)
        enclosed.append(submission)
        submission.began = handles.begin_wait(enclosed[-2:]) or submission.began
        return
    _waits.end(submission.began)
    _await_after_backward([submission])
    for output in outputs if type(outputs) is list else [outputs]:
        storage = _storage_of(first_tensor(output))
        if storage is not None:
            _by_storage[storage] = submission
    while len(_by_storage) > _MOST_UNAWAITED:
        del _by_storage[next(iter(_by_storage))]


def _storage_of(tensor: Any) -> int | None:
    """Return the address of a tensor's storage, by which functional collectives know their work."""
    if type(tensor) is not _torch.Tensor or tensor.layout != _torch.strided:
        return None
    return int(_torch._C._storage_address(tensor))


def writing_to(tensor: Any) -> Sequence[Submission]:
    submission = _by_storage.pop(_storage_of(tensor) or 0, None)
    return [submission] if submission else ()


def _await_after_backward(submissions: Sequence[Submission]) -> None:
    """Show DDP's wait for its buckets, in the callback that it queues after the last one.

    So a callback that is queued now runs before DDP's, and one that this queues runs after it.
    """
    backward_pass = _torch._C._current_graph_task_id()
    if backward_pass < 0:
        return
    if backward_pass not in _by_backward_pass:
        if len(_by_backward_pass) > _MOST_UNAWAITED:
            _by_backward_pass.clear()  # Passes that raised.
        _by_backward_pass[backward_pass] = []
        _queue_callback(_gradients_computed, backward_pass)
    _by_backward_pass[backward_pass].extend(submissions)


def _callback(bookkeeping: Function, *arguments: Any) -> None:
    HOOK.attempt(bookkeeping, *arguments)


def _queue_callback(bookkeeping: Function, *arguments: Any) -> None:
    engine = _torch.autograd.Variable._execution_engine
    engine.queue_callback(partial(_callback, bookkeeping, *arguments))


def _gradients_computed(backward_pass: int) -> None:
    submissions = _by_backward_pass.pop(backward_pass, [])
    began = handles.begin_wait(submissions)
    if began:
        _queue_callback(_finish, submissions, began)


def _finish(submissions: Sequence[Submission], began: int) -> None:
    _waits.end(began)
    handles.complete(submissions)


def _enclose(invocation: Invocation) -> Steps:
    """Intercept a C++ function that waits for every operation that it submits."""
    outer = _thread.enclosed
    enclosed = _thread.enclosed = []
    yield
    _thread.enclosed = outer
    if enclosed:
        _finish(enclosed, enclosed[-1].began)
        _ending.raised_by_framework(invocation.error)


def _get_future(invocation: Invocation) -> Steps:
    handles.await_queued(invocation.args[0])
    yield
    submissions = handles.submissions_of(invocation.args[0])
    if submissions and invocation.error is None:
        handles.attach(invocation.result, submissions)
        _await_after_backward(submissions)  # As a communication hook hands it to DDP.


def install(torch: Any) -> None:
    global _torch
    _torch = torch
    uncompiled(_callback)
    HOOK.wrap(torch.distributed, "_broadcast_coalesced", _enclose)
    HOOK.wrap(torch.distributed, "_verify_params_across_processes", _enclose)
    HOOK.wrap(torch.distributed.Reducer, "_rebuild_buckets", _enclose)
    HOOK.wrap(torch.distributed.Reducer, "_delay_all_reduce", _enclose)
    HOOK.wrap(torch._C._distributed_c10d.Work, "get_future", _get_future)
