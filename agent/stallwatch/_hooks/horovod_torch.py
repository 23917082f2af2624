"""Watches horovod.torch, whose every operation passes through one extension module."""

from __future__ import annotations

import os
import sys
from functools import partial
from time import monotonic_ns

from stallwatch import _ending, _names, _waits
from stallwatch._groups import Call, describe
from stallwatch._guard import Hook, Invocation, blind
from stallwatch._hooks import horovod, torch_autograd
from stallwatch._hooks.torch_compiler import uncompiled
from stallwatch._layout import CALL_COMPLETED, NAME_COMPLETED, SLOT_WAITED_NS
from stallwatch._paths import path_of
from stallwatch._record import record
from stallwatch._replacing import hide_probe_frames, replace
from stallwatch._types import Any, Callable, FrameType, Function, Steps

HOOK = Hook("horovod.torch", "communication", uncompiled)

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
_OPTIMIZERS_METHOD = "_allreduce_grad_async"
_pending: dict[int, tuple[Call, int, str, Any]] = {}
"""By handle: the call, its name's cell, the operation, and a tensor that Horovod holds as long."""
os.register_at_fork(after_in_child=_pending.clear)


def _call_of(op: str, arguments: tuple[Any, ...], frame: FrameType | None) -> Call | None:
    if op in _POSITIONS:
        process_set = arguments[_POSITIONS[op][1]]
    else:
        process_set = arguments[0] if op == "barrier" else 0
    root = arguments[_ROOT_POSITION] if op == "broadcast" else None
    return horovod.call_of(op, process_set, root, frame)


def _submitted(op: str, arguments: tuple[Any, ...], handle: int, frame: FrameType | None) -> None:
    name, tensor = op, None
    if op in _POSITIONS:
        tensor, given = arguments[0], arguments[_POSITIONS[op][0]]
        name = given.decode(errors="replace") if given else f"noname.{handle}"
        if isinstance(tensor, (list, tuple)):
            tensor, name = tensor[0], f"{name}_1of{len(tensor)}"
    if call := _call_of(op, arguments, frame):
        _pending[handle] = call, _names.submit(call, op, name), op, tensor


def _submit(op: str, invocation: Invocation) -> Steps:
    yield
    _ending.raised_by_framework(invocation.error)
    if invocation.error is None:
        _submitted(op, invocation.args, invocation.result, invocation.frame)


class _BackwardPass:
    """The optimizer's latest backward pass. All its gradients have one path, found once."""

    number = process_set = -1
    call: Any = None
    cells: dict[Any, int] = {}  # noqa: RUF012 - replaced, never filled


_latest = _BackwardPass()


def _pass_counter() -> Callable[[], int]:
    return getattr(sys.modules["torch"]._C, "_current_graph_task_id", lambda: -1)


def _gradient_submitted(
    arguments: tuple[Any, ...], handle: int, backward_pass: int, frame: FrameType
) -> None:
    _submitted("allreduce", arguments, handle, frame)
    name, caller = arguments[3], frame.f_back and frame.f_back.f_back
    is_optimizers = caller and caller.f_code.co_name == _OPTIMIZERS_METHOD
    if backward_pass >= 0 and name and is_optimizers and handle in _pending:
        call, cell, _, _ = _pending[handle]
        _latest.number, _latest.process_set = backward_pass, arguments[7]
        _latest.call, _latest.cells = call, _names.recurring(call)
        if record.words[cell] > 1:
            _latest.cells[name] = cell


def _repeats_latest(backward_pass: int, frame: FrameType) -> bool:
    """Go on with the latest pass's call and names, if this one starts on the same path."""
    call = _latest.call
    is_same_group = call.group is horovod.groups.get(_latest.process_set)
    if backward_pass < 0 or not is_same_group or path_of(frame) is not call.path:
        return False
    _latest.number = backward_pass
    _names.note_in_history(call)
    return True


def _wrap_allreduce(real: Callable[..., int]) -> Function:
    """Count allreduces. It runs for every gradient, so the guard and ``_names`` are inlined."""
    current_pass = _pass_counter()

    def submit(*arguments: Any) -> int:
        try:
            handle = real(*arguments)
        except Exception as error:
            _ending.raised_by_framework(error)
            hide_probe_frames(error)
            raise
        backward_pass, call = current_pass(), _latest.call
        cell = _latest.cells.get(arguments[3])
        if (
            cell
            and arguments[7] == _latest.process_set
            and (
                (backward_pass == _latest.number and call.cell == call.group.latest)
                or HOOK.attempt(_repeats_latest, backward_pass, sys._getframe(1))
            )
        ):
            words = record.words
            words[cell] += 1
            words[call.cell] = next(call.submissions)
            _pending[handle] = call, cell, "allreduce", arguments[0]
        else:
            HOOK.attempt(_gradient_submitted, arguments, handle, backward_pass, sys._getframe(1))
        return handle

    return uncompiled(submit)


def _wrap_wait(real: Callable[[int], Any]) -> Function:
    """Show waits. It runs for every gradient, so the guard and ``_waits`` are inlined."""
    current = _waits.current

    def wait_and_clear(handle: int) -> Any:
        pending = _pending.pop(handle, None)
        slot = pending and (current.slot or HOOK.attempt(_waits.own_slot))
        words = record.words
        if pending and slot:
            words[slot] = pending[1]
        began = monotonic_ns()
        try:
            return real(handle)
        except Exception as error:
            if pending:  # Horovod compares shapes itself, so they matter only once it objects.
                HOOK.attempt(pending[0].redescribe, describe(pending[3]))
            _ending.raised_by_framework(error)
            hide_probe_frames(error)
            raise
        finally:
            if pending and slot:
                call, cell, op, _ = pending
                words[slot] = 0
                words[slot + SLOT_WAITED_NS] += monotonic_ns() - began
                words[cell + NAME_COMPLETED] += 1
                words[call.cell + CALL_COMPLETED] = next(call.completions)
                if op == "join":
                    HOOK.attempt(_names.reset_counts, call.group)

    return uncompiled(wait_and_clear)


def _queue(op: str, invocation: Invocation) -> Steps:
    """Show submitting as a wait. With dynamic process sets it takes a lock held as ranks talk."""
    is_gradient = op == "allreduce" and _pass_counter()() == _latest.number >= 0
    if call := _latest.call if is_gradient else _call_of(op, invocation.args, invocation.frame):
        yield from _waits.blocked(call.cell)


def _wrap_operation(real: Function, op: str, is_grouped: bool) -> Function:
    if os.environ.get("HOROVOD_DYNAMIC_PROCESS_SETS", "0") != "0":
        real = HOOK.intercept(real, partial(_queue, op))
    is_gradient = op == "allreduce" and not is_grouped
    return _wrap_allreduce(real) if is_gradient else HOOK.intercept(real, partial(_submit, op))


def install(module: Any) -> None:
    if not horovod.is_known_version():
        return
    library = module.mpi_lib
    for name in [name for name in vars(library) if name.startswith(_PREFIX)]:
        op, is_async, _ = name[len(_PREFIX) :].replace("grouped_", "").partition("_async")
        if op == "wait_and_clear":
            replace(library, name, _wrap_wait)
        elif op == "reset":  # Handles start again from 1.
            HOOK.wrap(library, name, lambda _: _pending.clear())
        elif op in _POSITIONS or op in ("join", "barrier"):
            replace(library, name, partial(_wrap_operation, op=op, is_grouped="grouped_" in name))
        elif is_async:
            blind(f"horovod.torch: the probe does not know the operation {op}")
    torch_autograd.HOOK.attempt(torch_autograd.install)
