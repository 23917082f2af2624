"""horovod.torch. Every operation passes through a function of one extension module."""

from __future__ import annotations

import os
import sys
from functools import partial
from time import monotonic_ns

from stallwatch import _ending, _names, _waits
from stallwatch._groups import describe
from stallwatch._guard import Hook, blind, hide_wrapper
from stallwatch._hooks import horovod, torch_autograd
from stallwatch._hooks.torch_compiler import uncompiled
from stallwatch._layout import CALL_COMPLETED, NAME_COMPLETED, SLOT_WAITED_NS
from stallwatch._record import record
from stallwatch._replacing import around, replace
from stallwatch._sites import site_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable

    from stallwatch._groups import Call
    from stallwatch._replacing import Arguments, Function, Options

    Pending = tuple[Call, int, str, Any]
    """The call, its name's cell, the operation, and a tensor that Horovod holds for as long."""

HOOK = Hook("horovod.torch", "communication")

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
_pending: dict[int, Pending] = {}
os.register_at_fork(after_in_child=_pending.clear)


def _call_of(op: str, arguments: tuple[Any, ...], frame: FrameType | None) -> Call | None:
    if op in _POSITIONS:
        process_set = arguments[_POSITIONS[op][1]]
    else:
        process_set = arguments[0] if op == "barrier" else 0
    root = arguments[_ROOT_POSITION] if op == "broadcast" else None
    group = horovod.group_of(process_set)
    if group is None or (root is not None and root not in group.members):
        return None
    return group.call(site_of(frame), op, "join" if op == "join" else "all", root)


def _submitted(op: str, arguments: tuple[Any, ...], handle: int, frame: FrameType) -> None:
    name, tensor = op, None
    if op in _POSITIONS:
        tensor, given = arguments[0], arguments[_POSITIONS[op][0]]
        name = given.decode("utf-8", "replace") if given else f"noname.{handle}"
        if isinstance(tensor, (list, tuple)):
            tensor, name = tensor[0], f"{name}_1of{len(tensor)}"
    call = _call_of(op, arguments, frame)
    if call is not None:
        _pending[handle] = call, _names.submit(call, op, name), op, tensor


class _BackwardPass:
    """The optimizer submits all of one backward pass from one site, so that is found once."""

    number = process_set = -1
    call: Any = None
    site: object = None
    cells: dict[Any, int] = {}  # noqa: RUF012 - replaced, never filled


_latest = _BackwardPass()


def _pass_counter() -> Callable[[], int]:
    return getattr(sys.modules["torch"]._C, "_current_graph_task_id", lambda: -1)


def _gradient_submitted(
    arguments: tuple[Any, ...], handle: int, backward_pass: int, frame: FrameType
) -> None:
    name, caller = arguments[3], frame.f_back and frame.f_back.f_back
    if backward_pass < 0 or not name or not caller or caller.f_code.co_name != _OPTIMIZERS_METHOD:
        _submitted("allreduce", arguments, handle, frame)
        return
    if (backward_pass, arguments[7]) == (_latest.number, _latest.process_set):
        cell = _names.submit(_latest.call, "allreduce", name.decode("utf-8", "replace"))
        _pending[handle] = _latest.call, cell, "allreduce", arguments[0]
    else:
        _submitted("allreduce", arguments, handle, frame)
    if handle in _pending:
        call, cell, _, _ = _pending[handle]
        _latest.number, _latest.process_set = backward_pass, arguments[7]
        _latest.call, _latest.site, _latest.cells = call, site_of(frame), _names.recurring(call)
        if record.words[cell] > 1:
            _latest.cells[name] = cell


def _repeats_latest(backward_pass: int, frame: FrameType) -> bool:
    """Most passes start where the one before did, and go on with its call and its names."""
    call = _latest.call
    is_same_group = call.group is horovod.groups.get(_latest.process_set)
    if backward_pass < 0 or not is_same_group or site_of(frame) is not _latest.site:
        return False
    _latest.number = backward_pass
    _names.take_turn(call)
    return True


def _watch_allreduce(real: Callable[..., int]) -> Callable[..., int]:
    """It runs for every gradient, so ``_names.submit`` is written out for those seen before."""
    current_pass = _pass_counter()

    def submit(*arguments: Any) -> int:
        try:
            handle = real(*arguments)
        except Exception as error:
            _ending.raised_by_framework(error)
            hide_wrapper(error)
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


def _watch_submission(real: Callable[..., int], op: str) -> Callable[..., int]:
    def submit(*arguments: Any) -> int:
        try:
            handle = real(*arguments)
        except Exception as error:
            _ending.raised_by_framework(error)
            hide_wrapper(error)
            raise
        HOOK.attempt(_submitted, op, arguments, handle, sys._getframe(1))
        return handle

    return uncompiled(submit)


def _watch_queueing(real: Callable[..., int], op: str) -> Callable[..., int]:
    """With dynamic process sets, submitting takes a lock that Horovod holds while ranks talk."""
    current_pass = _pass_counter()

    def begin(arguments: Arguments, options: Options, frame: FrameType | None) -> Any:
        is_gradient = op == "allreduce" and current_pass() == _latest.number >= 0
        call = _latest.call if is_gradient else _call_of(op, arguments, frame)
        return call and (call, _waits.begin(call.cell))

    return uncompiled(around(HOOK, begin, lambda wait, *_: _waits.end(wait[1]))(real))


def _refused(pending: Pending) -> None:
    """Horovod compares shapes and types itself, so they matter only once it has objected."""
    call, _, _, tensor = pending
    call.redescribe(describe(tensor))


def _watch_wait(real: Callable[[int], Any]) -> Callable[[int], Any]:
    """It runs for every gradient, so ``_waits`` and ``_names.complete`` are written out in it."""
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
            if pending:
                HOOK.attempt(_refused, pending)
            _ending.raised_by_framework(error)
            hide_wrapper(error)
            raise
        finally:
            if pending and slot:
                call, cell, op, _ = pending
                words[slot] = 0
                words[slot + SLOT_WAITED_NS] += monotonic_ns() - began
                words[cell + NAME_COMPLETED] += 1
                words[call.cell + CALL_COMPLETED] = next(call.completions)
                if op == "join":
                    HOOK.attempt(_names.start_over, call.group)

    return uncompiled(wait_and_clear)


def _watch_operation(real: Function, op: str, is_grouped: bool) -> Function:
    if os.environ.get("HOROVOD_DYNAMIC_PROCESS_SETS", "0") != "0":
        real = _watch_queueing(real, op)
    is_gradient = op == "allreduce" and not is_grouped
    return _watch_allreduce(real) if is_gradient else _watch_submission(real, op)


def install(module: Any) -> None:
    if not horovod.is_known_version():
        return
    library = module.mpi_lib
    for name in [name for name in vars(library) if name.startswith(_PREFIX)]:
        op, is_async, _ = name[len(_PREFIX) :].replace("grouped_", "").partition("_async")
        if op == "wait_and_clear":
            replace(library, name, _watch_wait)
        elif op == "reset":  # Handles start again from 1.
            replace(library, name, around(HOOK, lambda *_: _pending.clear()))
        elif op in _POSITIONS or op in ("join", "barrier"):
            replace(library, name, partial(_watch_operation, op=op, is_grouped="grouped_" in name))
        elif is_async:
            blind(f"horovod.torch: the probe does not know the operation {op}")
    torch_autograd.HOOK.attempt(torch_autograd.install)
