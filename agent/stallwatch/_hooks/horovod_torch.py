"""horovod.torch. Every operation passes through one extension module, so that is replaced."""

from __future__ import annotations

import sys

from stallwatch import _ending, _names, _waits
from stallwatch._groups import describe
from stallwatch._guard import Hook, blind, hide_wrapper
from stallwatch._hooks.horovod import group_of
from stallwatch._sites import site_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable

    from stallwatch._groups import Call

HOOK = Hook("horovod.torch")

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
_MOST_PENDING = 65536
_pending: dict[int, tuple[Call, int, str]] = {}


def _submitted(op: str, arguments: tuple[Any, ...], handle: int, frame: FrameType) -> None:
    root = tensor = None
    if op in ("join", "barrier"):
        name, group = op, group_of(arguments[0] if op == "barrier" else 0)
    else:
        name_at, set_at = _POSITIONS[op]
        tensor, given, group = arguments[0], arguments[name_at], group_of(arguments[set_at])
        name = given.decode("utf-8", "replace") if given else f"noname.{handle}"
        if isinstance(tensor, (list, tuple)):
            tensor, name = tensor[0], f"{name}_1of{len(tensor)}"
        if op == "broadcast":
            root = arguments[_ROOT_POSITION]
    if group is not None:
        needs = "join" if op == "join" else "all"
        call = group.call(site_of(frame), op, needs, root, signature=lambda: describe(tensor))
        if len(_pending) > _MOST_PENDING:
            _pending.clear()  # A job that never waits for its handles.
        _pending[handle] = call, _names.submit(call, op, name), op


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

    return submit


def _completed(call: Call, cell: int, op: str, began: int) -> None:
    _waits.end(began)
    _names.complete(call, cell)
    if op == "join":
        _names.start_over(call.group)


def _watch_wait(real: Callable[[int], Any]) -> Callable[[int], Any]:
    def wait_and_clear(handle: int) -> Any:
        entry = _pending.pop(handle, None)
        began = HOOK.attempt(_waits.begin, entry[1]) if entry else None
        try:
            return real(handle)
        except Exception as error:
            _ending.raised_by_framework(error)
            hide_wrapper(error)
            raise
        finally:
            if entry and began:
                HOOK.attempt(_completed, *entry, began)

    return wait_and_clear


class _Library:
    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._real, name)
        op, is_async, _ = name[len(_PREFIX) :].replace("grouped_", "").partition("_async")
        if op == "wait_and_clear":
            function = _watch_wait(function)
        elif op in _POSITIONS or op in ("join", "barrier"):
            function = _watch_submission(function, op)
        elif is_async:
            blind(f"horovod.torch: the probe does not know the operation {op}")
        setattr(self, name, function)
        return function


def install(module: Any) -> None:
    version = getattr(sys.modules["horovod"], "__version__", "unknown")
    if not version.startswith("0.28."):
        # Other versions order the arguments differently.
        blind(f"horovod {version} is not supported; 0.28 is")
        return
    module.mpi_lib = _Library(module.mpi_lib)
