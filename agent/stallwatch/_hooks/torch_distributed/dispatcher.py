"""Sees each operation in PyTorch's dispatcher, where those from Python and from C++ all pass."""

from __future__ import annotations

import inspect
import sys

from stallwatch import _ending, _waits
from stallwatch._guard import hide_wrapper
from stallwatch._hooks.torch_compiler import uncompiled
from stallwatch._hooks.torch_distributed import handles, native_waits
from stallwatch._hooks.torch_distributed.operations import Operation
from stallwatch._hooks.torch_distributed.patching import HOOK

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from stallwatch._hooks.torch_distributed.operations import Submission

_KEY = "BackendSelect"
"""The last stop before the backend. PyTorch itself has no kernel there for these operations."""

_libraries: list[Any] = []  # A library's kernels last as long as it does.


def is_supported(torch: Any) -> bool:
    return (
        "with_keyset" in inspect.signature(torch.library.Library.impl).parameters
        and hasattr(torch._C._DispatchOperatorHandle, "redispatch_boxed")
        and hasattr(torch.distributed.ProcessGroup, "unbox")
    )


def _returned(submission: Submission, operation: Operation, arguments: tuple[Any, ...]) -> None:
    if operation.blocks:
        _waits.end(submission.began)
    elif submission.queue is not None:
        _waits.end(submission.began)
        submission.queue.add(submission.call, submission.target)
    elif handles.collect(submission):
        _waits.end(submission.began)
    else:
        native_waits.submitted(submission, arguments[0])


def _refused(submission: Submission, operation: Operation, error: BaseException) -> None:
    # Gloo only queues a collective here, so if that fails the fault is this rank's own.
    if operation.reaches_peers or submission.queue is not None:
        _ending.raised_by_framework(error)
    _waits.end(submission.began)
    submission.call.group.doubt()  # It was counted, and the backend may never have had it.


def _operation_kernel(operation: Operation, forward: Callable[..., Any], key: Any) -> Any:
    def kernel(keys: Any, *arguments: Any, **options: Any) -> Any:
        # Already a wait: NCCL connects to its peers inside a group's first operation.
        submission = HOOK.attempt(operation.begin, arguments, sys._getframe().f_back)
        try:
            result = forward(keys.remove(key), *arguments, **options)
        except BaseException as error:
            if submission:
                HOOK.attempt(_refused, submission, operation, error)
            hide_wrapper(error)
            raise
        if submission:
            HOOK.attempt(_returned, submission, operation, arguments)
        return result

    return kernel


def _wait_kernel(forward: Callable[..., Any], key: Any) -> Any:
    def wait_tensor(keys: Any, tensor: Any) -> Any:
        submissions = HOOK.attempt(native_waits.writing_to, tensor)
        try:
            return handles.wait_in(submissions, forward, keys.remove(key), tensor)
        except BaseException as error:
            hide_wrapper(error)
            raise

    return wait_tensor


def install(torch: Any) -> None:
    key = getattr(torch._C.DispatchKey, _KEY)
    library = torch.library.Library("c10d", "IMPL")
    functional = torch.library.Library("_c10d_functional", "IMPL")
    _libraries.extend([library, functional])
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "c10d":
            base, _, overload = qualified.partition(".")
            handle = torch._C._dispatch_find_schema_or_throw(base, overload)
            parameters = [parameter.name for parameter in handle.schema().arguments]
            if "process_group" in parameters:
                operation = Operation(name, parameters, torch.distributed.ProcessGroup.unbox)
                kernel = _operation_kernel(operation, handle.redispatch_boxed, key)
                library.impl(name, uncompiled(kernel), _KEY, with_keyset=True)
    handle = torch._C._dispatch_find_schema_or_throw("_c10d_functional::wait_tensor", "")
    kernel = _wait_kernel(handle.redispatch_boxed, key)
    functional.impl("wait_tensor", uncompiled(kernel), _KEY, with_keyset=True)
