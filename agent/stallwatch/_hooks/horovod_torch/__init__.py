"""Watches horovod.torch, whose every operation passes through one extension module."""

from __future__ import annotations

import os
from functools import partial

from stallwatch import _ending, _names, _waits
from stallwatch._groups import Call, describe
from stallwatch._guard import Invocation, blind
from stallwatch._hooks import horovod, torch_autograd, torch_syncs
from stallwatch._hooks.horovod_torch import optimizer
from stallwatch._hooks.horovod_torch.handles import HOOK, burst, pending
from stallwatch._hooks.torch_compiler import uncompiled
from stallwatch._layout import NAME_COMPLETED
from stallwatch._record import record
from stallwatch._replacing import hide_probe_frames, replace
from stallwatch._sites import backward_callers
from stallwatch._types import Any, Callable, Function, Steps

__all__ = ["HOOK", "install"]

_PREFIX = "horovod_torch_"
# Where the name and the process set stand among each function's arguments.
_POSITIONS = {
    "allreduce": (3, 7),
    "allgather": (2, 3),
    "broadcast": (3, 4),
    "alltoall": (4, 5),
    "reducescatter": (2, 4),
}
_ROOT_POSITION = 2


def _call_of(op: str, invocation: Invocation) -> Call | None:
    arguments = invocation.args
    if op in _POSITIONS:
        process_set = arguments[_POSITIONS[op][1]]
    else:
        process_set = arguments[0] if op == "barrier" else 0
    root = arguments[_ROOT_POSITION] if op == "broadcast" else None
    return horovod.call_of(op, process_set, root, invocation.frame)


def _submit(op: str, invocation: Invocation) -> Steps:
    torch_syncs.use_cuda_if_started()
    yield
    _ending.raised_by_framework(invocation.error)
    if invocation.error is None and (call := _call_of(op, invocation)):
        name, handle = op, invocation.result
        if op in _POSITIONS:
            tensors, given = invocation.args[0], invocation.args[_POSITIONS[op][0]]
            name = given.decode(errors="replace") if given else f"noname.{handle}"
            if isinstance(tensors, (list, tuple)):
                name = f"{name}_1of{len(tensors)}"
        pending[handle] = call, _names.submit(call, op, name)


def _submit_allreduce(invocation: Invocation) -> Steps:
    """Count it one level above the extension, where the optimizer's gradients can pass by."""
    torch_syncs.use_cuda_if_started()
    yield
    if isinstance(invocation.error, RuntimeError):
        _ending.raised_by_framework(invocation.error)
    elif invocation.error is None:
        process_set = invocation.argument(6, "process_set").process_set_id
        if call := horovod.call_of("allreduce", process_set, None, invocation.frame):
            name = invocation.argument(2, "name") or f"noname.{invocation.result}"
            pending[invocation.result] = call, _names.submit(call, "allreduce", name)


def _wait_failed(operations: Any, handle: int, call: Call, error: BaseException) -> None:
    """Horovod compares shapes itself, so they matter only once it objects."""
    _ending.raised_by_framework(error)
    given = operations._handle_map.get(handle, [None])[0]
    call.redescribe(describe(given[0] if isinstance(given, tuple) else given))


def _wait(operations: Any, invocation: Invocation) -> Steps:
    handle = invocation.args[0]
    if handle not in pending or len(operations._handle_map) != len(pending) + len(burst.cells):
        optimizer.count_before_wait(handle)
    if entry := pending.pop(handle, None):
        call, cell = entry
        began = _waits.begin(cell)
        yield
        _waits.end(began)
        _names.complete(call, cell)
        if isinstance(invocation.error, Exception):
            _wait_failed(operations, handle, call, invocation.error)
        if call.fields["op"] == "join":
            _names.reset_counts(call.group)


def _wrap_wait(operations: Any, real: Callable[[int], None]) -> Function:
    """Show waits. For a gradient of the burst it does as little as it can."""
    long_way = HOOK.intercept(real, partial(_wait, operations))
    current, cells = _waits.current, burst.cells

    def wait_and_clear(handle: int) -> Any:
        slot, cell = current.slot, 0
        if slot and len(operations._handle_map) == len(pending) + len(cells):
            cell = cells.pop(handle, 0)
        words = record.words
        try:
            if not cell:
                return long_way(handle)
            words[slot] = cell
            return real(handle)
        except BaseException as error:
            if cell and isinstance(error, Exception):
                HOOK.attempt(_wait_failed, operations, handle, burst.call, error)
            hide_probe_frames(error)
            raise
        finally:
            if cell:
                words[slot] = 0
                words[cell + NAME_COMPLETED] += 1

    return uncompiled(wait_and_clear)


def _queue(op: str, invocation: Invocation) -> Steps:
    """Show submitting as a wait. With dynamic process sets it takes a lock held as ranks talk."""
    is_gradient = op == "allreduce" and backward_callers
    if call := (is_gradient and burst.call) or _call_of(op, invocation):
        yield from _waits.blocked(call.cell)


def _wrap_operation(library: Any, name: str, op: str) -> None:
    def wrap(real: Function) -> Function:
        for interceptor in interceptors:
            real = HOOK.intercept(real, partial(interceptor, op))
        return real

    interceptors = [] if os.environ.get("HOROVOD_DYNAMIC_PROCESS_SETS", "0") == "0" else [_queue]
    if op != "allreduce" or "grouped_" in name:
        interceptors.append(_submit)
    if interceptors:
        replace(library, name, wrap)


def install(module: Any) -> None:
    if not horovod.is_known_version():
        HOOK.on = False
        return
    library = module.mpi_lib
    for name in [name for name in vars(library) if name.startswith(_PREFIX)]:
        op, is_async, _ = name[len(_PREFIX) :].replace("grouped_", "").partition("_async")
        if op == "wait_and_clear":
            replace(library, name, partial(_wrap_wait, module))
        elif op == "reset":
            HOOK.wrap(library, name, optimizer.restart_handles)
        elif op in _POSITIONS or op in ("join", "barrier"):
            _wrap_operation(library, name, op)
        elif is_async:
            blind(f"horovod.torch: the probe does not know the operation {op}")
    HOOK.wrap(module, "_allreduce_async", _submit_allreduce)
    torch_autograd.HOOK.attempt(torch_autograd.install)
