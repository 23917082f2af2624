"""Counts non-blocking and persistent operations, and shows the waits for them."""

from __future__ import annotations

from functools import partial

from stallwatch import _ending, _waits
from stallwatch._attached import Attached
from stallwatch._groups import Call
from stallwatch._guard import Invocation
from stallwatch._hooks.mpi4py.patching import wrap_method
from stallwatch._types import Any, Callable, Sequence, Steps


class _Operation:
    __slots__ = ("calls", "persistent", "targets")

    def __init__(self, calls: list[Call], persistent: bool) -> None:
        self.calls = calls
        self.persistent = persistent
        self.targets: list[int] = []

    def start(self) -> None:
        self.finish()
        self.targets = [call.submit() for call in self.calls]

    def finish(self) -> None:
        if self.targets:
            self.targets = []
            for call in self.calls:
                call.complete()

    def cancel(self) -> None:
        self.calls[0].group.mark_inexact()  # It will complete, with or without its message.


_operations = Attached()
"""By their requests. Holding a request itself would keep its buffer alive."""


def wrap_start(owner: type, name: str, find_calls: Callable[[Invocation], list[Call]]) -> None:
    """Intercept a method that returns a request."""
    persistent = name.endswith("_init")

    def start(invocation: Invocation) -> Steps:
        yield
        if invocation.error is None and (calls := find_calls(invocation)):
            operation = _operations.put(invocation.result, _Operation(calls, persistent))
            if not persistent:
                operation.start()
            elif calls[0].ordered:
                # Members may start persistent collectives in different orders.
                calls[0].group.mark_inexact()

    wrap_method(owner, name, start)


def _requests_in(invocation: Invocation) -> Sequence[Any]:
    if invocation.args and not isinstance(invocation.args[0], type):
        return invocation.args[:1]
    requests = invocation.argument(1, "requests", ())
    return requests if isinstance(requests, (list, tuple)) else ()


def _targets(requests: Sequence[Any], any_of: bool) -> list[int]:
    targets = []
    for request in requests:
        operation = _operations.get(id(request))
        if operation is not None:
            targets += operation.targets
        elif any_of and request:
            return []  # One that the probe did not see start may end the wait.
    return targets


def _wait_or_test(name: str, invocation: Invocation) -> Steps:
    blocks, any_of = name.startswith("wait"), name.endswith(("any", "some"))
    requests = _requests_in(invocation)
    yield from _waits.blocked(*_targets(requests, any_of) if blocks else (), any_of=any_of)
    if invocation.error is not None:
        _ending.raised_by_framework(invocation.error)
        return
    # A finished request becomes null, unless it is persistent; then only the result tells.
    outcome = invocation.result[0] if isinstance(invocation.result, tuple) else invocation.result
    if any_of:
        done: Any = (outcome,) if name.endswith("any") else outcome or ()
    else:
        done = range(len(requests)) if blocks or outcome else ()
    for index, request in enumerate(requests):
        operation = _operations.get(id(request))
        if operation is not None and (index in done if operation.persistent else not request):
            operation.finish()
            if not operation.persistent:
                del _operations[id(request)]  # A job that keeps its requests must not keep calls.


def _for_each(action: Callable[[_Operation], None], invocation: Invocation) -> Steps:
    yield
    for request in _requests_in(invocation) if invocation.error is None else ():
        if id(request) in _operations:
            action(_operations[id(request)])


def install(mpi: Any) -> None:
    for verb in ("Wait", "wait", "Test", "test"):
        for name in (verb, f"{verb}all", f"{verb}any", f"{verb}some"):
            wrap_method(mpi.Request, name, partial(_wait_or_test, name.lower()))
    for name in ("Start", "Startall"):
        wrap_method(mpi.Prequest, name, partial(_for_each, _Operation.start))
    for name in ("Cancel", "cancel"):
        wrap_method(mpi.Request, name, partial(_for_each, _Operation.cancel))
