"""Non-blocking and persistent operations, and the waits for them."""

from __future__ import annotations

import sys
from _weakref import ref  # weakref itself is slow to import

from stallwatch import _ending, _waits
from stallwatch._guard import hide_wrapper
from stallwatch._hooks.mpi4py.patching import HOOK, replace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Sequence

    from stallwatch._groups import Call
    from stallwatch._hooks.mpi4py.patching import Method


class _Operation:
    __slots__ = ("calls", "persistent", "reference", "targets")

    def __init__(self, request: Any, calls: list[Call], persistent: bool) -> None:
        key = id(request)
        # Holding the request itself would keep its buffer alive.
        self.reference = ref(request, lambda _: _operations.pop(key, None))
        self.calls = calls
        self.persistent = persistent
        self.targets: list[int] = []

    def start(self) -> None:
        self.targets = [call.submit() for call in self.calls]

    def finish(self) -> None:
        if self.targets:
            self.targets = []
            for call in self.calls:
                call.complete()


_operations: dict[int, _Operation] = {}


def _started(
    find_calls: Callable[..., list[Call]], request: Any, persistent: bool, *rest: Any
) -> None:
    calls = find_calls(*rest)
    if calls:
        operation = _operations[id(request)] = _Operation(request, calls, persistent)
        if not persistent:
            operation.start()
        elif calls[0].ordered:
            # Members may start persistent collectives in different orders.
            calls[0].group.doubt()


def watch_start(real: Method, find_calls: Callable[..., list[Call]], persistent: bool) -> Method:
    def start(self: Any, *arguments: Any, **options: Any) -> Any:
        try:
            request = real(self, *arguments, **options)
        except Exception as error:
            hide_wrapper(error)
            raise
        frame = sys._getframe().f_back
        HOOK.attempt(_started, find_calls, request, persistent, self, arguments, options, frame)
        return request

    return start


def _requests_in(first: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Sequence[Any]:
    if not isinstance(first, type):
        return (first,)
    requests = arguments[0] if arguments else options.get("requests", ())
    return requests if isinstance(requests, (list, tuple)) else ()


def _begin(requests: Sequence[Any], any_of: bool) -> int | None:
    targets = []
    for request in requests:
        operation = _operations.get(id(request))
        if operation is not None:
            targets += operation.targets
        elif any_of and request:
            return None  # One that the probe did not see start may end the wait.
    return _waits.begin(targets[0], targets[1:], any_of) if targets else None


def _settle(requests: Sequence[Any], name: str, result: Any) -> None:
    # A finished request becomes null, unless it is persistent; then only the result tells.
    outcome = result[0] if isinstance(result, tuple) else result
    if name.endswith("any"):
        done: Any = (outcome,)
    elif name.endswith("some"):
        done = outcome or ()
    else:
        done = range(len(requests)) if name.startswith("wait") or outcome else ()
    for index, request in enumerate(requests):
        operation = _operations.get(id(request))
        if operation is not None and (index in done if operation.persistent else not request):
            operation.finish()


def _watch_completion(real: Method, name: str) -> Method:
    blocks, any_of = name.startswith("wait"), name.endswith(("any", "some"))

    def complete(first: Any, *arguments: Any, **options: Any) -> Any:
        requests = _requests_in(first, arguments, options)
        began = HOOK.attempt(_begin, requests, any_of) if blocks else None
        try:
            result = real(first, *arguments, **options)
        except Exception as error:
            _ending.raised_by_framework(error)
            hide_wrapper(error)
            raise
        finally:
            if began:
                HOOK.attempt(_waits.end, began)
        HOOK.attempt(_settle, requests, name, result)
        return result

    return complete


def _start(operation: _Operation) -> None:
    operation.finish()
    operation.start()


def _cancel(operation: _Operation) -> None:
    operation.calls[0].group.doubt()  # It will complete, with or without its message.


def _apply(action: Callable[[_Operation], None], requests: Sequence[Any]) -> None:
    for request in requests:
        if id(request) in _operations:
            action(_operations[id(request)])


def _watch_action(real: Method, action: Callable[[_Operation], None]) -> Method:
    def act(first: Any, *arguments: Any, **options: Any) -> Any:
        result = real(first, *arguments, **options)
        HOOK.attempt(_apply, action, _requests_in(first, arguments, options))
        return result

    return act


def install(mpi: Any) -> None:
    for verb in ("Wait", "Test"):
        for name in (verb, f"{verb}all", f"{verb}any", f"{verb}some"):
            replace(mpi.Request, name, _watch_completion, name.lower())
            replace(mpi.Request, name.lower(), _watch_completion, name.lower())
    for name in ("Start", "Startall"):
        replace(mpi.Prequest, name, _watch_action, _start)
    for name in ("Cancel", "cancel"):
        replace(mpi.Request, name, _watch_action, _cancel)
