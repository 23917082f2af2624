"""Counts the gradients of Horovod's optimizers in bulk, since a wrapper for each costs too much.

An optimizer keeps the handles of what it has submitted. They are read when a backward pass ends,
and before any wait. So no count is ever ahead, and the counts of a rank that waits are exact.
"""

from __future__ import annotations

import itertools
import sys
from functools import partial
from operator import itemgetter
from time import monotonic_ns
from types import CodeType, FunctionType
from weakref import ref

from stallwatch import _ending, _names, _waits, _world
from stallwatch._attached import Attached
from stallwatch._groups import Call
from stallwatch._guard import Invocation
from stallwatch._hooks import horovod, torch_autograd, torch_syncs
from stallwatch._hooks.horovod_torch import handles
from stallwatch._hooks.horovod_torch.handles import HOOK, burst, pending
from stallwatch._hooks.torch_compiler import run_as_written
from stallwatch._layout import SLOT_WAITED_NS
from stallwatch._paths import path_of, path_through
from stallwatch._record import record
from stallwatch._replacing import hide_probe_frames, replace
from stallwatch._sites import backward_callers
from stallwatch._types import Any, FrameType, Function

__all__ = ["HOOK", "install"]

_MOST_REMEMBERED = 256
_handle_of = itemgetter(0)
_numbers = itertools.count()
_operations: Any = None
_optimizers = Attached()


class _Optimizer:
    def __init__(self, optimizer: Any, hook: CodeType) -> None:
        self.newest = 0
        """The latest handle that has been counted. Handles only grow."""
        self._number = next(_numbers)
        self._optimizer = ref(optimizer)
        self._hook = hook
        self._process_set = getattr(optimizer, "process_set", _operations.global_process_set)
        self._is_adasum = not hasattr(optimizer, "process_set")

    def count(self, frame: FrameType | None, in_backward: bool, awaited: int = 0) -> None:
        """Count what it has submitted since the last time. Hold the record's lock."""
        optimizer: Any = self._optimizer()
        parameters = optimizer._handles.copy() if optimizer is not None else {}
        fresh = list(map(_handle_of, parameters.values()))
        # Mostly they are all that is under way, and none has been counted.
        if (
            pending
            or fresh != list(_operations._handle_map)
            or not fresh
            or fresh[0] <= self.newest
        ):
            parameters = {p: own for p, own in parameters.items() if self._is_new(own[0], awaited)}
            fresh = list(map(_handle_of, parameters.values()))
        if not fresh or not (group := horovod.group_of(self._process_set.process_set_id)):
            return
        path = path_through(path_of(frame), self._hook) if in_backward else path_of(frame)
        call = group.call(path, "allreduce", "all")
        key = hash((self._number, *map(id, parameters)))
        if cells := _names.recurring(call).get(key):
            _names.submit_again(call, cells)
        else:
            cells = _submit_by_name(call, key, parameters, optimizer._parameter_names)
        self.newest = max(self.newest, max(fresh))
        if in_backward and not self._is_adasum:  # That one waits outside of ``synchronize``.
            burst.add(call, fresh, cells)
        else:
            pending.update((handle, (call, cell)) for handle, cell in zip(fresh, cells))

    def _is_new(self, handle: Any, awaited: int) -> bool:
        """An older handle that is not pending is just being awaited by another thread."""
        is_unknown = handle not in pending and handle not in burst.cells
        is_under_way = handle in _operations._handle_map
        return is_unknown and is_under_way and (handle > self.newest or handle == awaited)


def _submit_by_name(call: Call, key: int, parameters: dict[Any, Any], names: Any) -> list[int]:
    """Count parameters' gradients, and remember their cells for when the same ones come again."""
    cells = [
        _names.submit(call, "allreduce", names.get(parameter) or f"noname.{handle}")
        for parameter, (handle, _) in parameters.items()
    ]
    if all(record.words[cell] > 1 for cell in cells):
        known = _names.recurring(call)
        if len(known) >= _MOST_REMEMBERED:
            known.clear()
        known[key] = cells
    return cells


def count_before_wait(handle: int) -> None:
    """Count gradients of a backward pass that is under way, or those that a step has made up."""
    if "horovod" in _world.current:
        callers = backward_callers[:1]
        with record.lock:
            for optimizer in list(_optimizers.values()):
                optimizer.count(callers[0] if callers else sys._getframe(), bool(callers), handle)
            burst.release(handle)
        if handle not in pending:  # Nobody has seen it submitted.
            for group in list(horovod.groups.values()):
                group.mark_inexact()


def _after_backward(invocation: Invocation) -> None:
    with record.lock:
        for optimizer in list(_optimizers.values()):
            optimizer.count(invocation.frame, True)
    if invocation.error is not None:
        _note_error(invocation.error)


def _note_error(error: BaseException) -> None:
    if isinstance(error, _operations.HorovodInternalError):
        _ending.raised_by_framework(error)


def _wrap_synchronize(real: Function) -> Function:
    """Time a step's waits as one, and count the burst's as complete."""

    def synchronize(*args: Any, **kwargs: Any) -> Any:
        slot = _waits.current.slot or HOOK.attempt(_waits.own_slot)
        began = slot and monotonic_ns() - record.words[slot + SLOT_WAITED_NS]
        try:
            return real(*args, **kwargs)
        except BaseException as error:
            _note_error(error)
            hide_probe_frames(error)
            raise
        finally:
            if slot and began:
                record.words[slot + SLOT_WAITED_NS] = monotonic_ns() - began
            HOOK.attempt(burst.settle)

    return run_as_written(synchronize)


def restart_handles(_: Invocation) -> None:
    handles.forget()
    for optimizer in list(_optimizers.values()):
        optimizer.newest = 0


def _watch(hook: CodeType, invocation: Invocation) -> None:
    torch_syncs.use_cuda_if_started()
    _optimizers.put(invocation.args[0], _Optimizer(invocation.args[0], hook))


def _uncounted(function: Any) -> FunctionType:
    """Copy ``allreduce_async_``, so that the copy calls what the probe has wrapped directly."""
    scope = {**function.__globals__, "_allreduce_async": _operations._allreduce_async.__wrapped__}
    return FunctionType(function.__code__, scope, argdefs=function.__defaults__)


def install(module: Any) -> None:
    global _operations
    _operations = sys.modules["horovod.torch.mpi_ops"]
    for cls in (module._DistributedOptimizer, module._DistributedAdasumOptimizer):
        constants = cls._make_hook.__code__.co_consts
        hook = next(each for each in constants if isinstance(each, CodeType))
        HOOK.wrap(cls, "_register_hooks", partial(_watch, hook))
    replace(module._DistributedOptimizer, "synchronize", _wrap_synchronize)
    torch_autograd.after_backward.append(partial(HOOK.attempt, _after_backward))
    module.allreduce_async_ = _uncounted(module.allreduce_async_)
