"""Non-blocking and persistent operations, and the waits for them."""

from __future__ import annotations

from stallwatch import _ending, _waits
from stallwatch._attached import Attached
from stallwatch._hooks.mpi4py.patching import HOOK, replace_method
from stallwatch._replacing import argument, around

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Sequence

    from stallwatch._groups import Call
    from stallwatch._replacing import Arguments, Options, Watch


class _Operation:
    __slots__ = ("calls", "persistent", "targets")

    def __init__(self, calls: list[Call], persistent: bool) -> None:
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


_operations = Attached()
"""By their requests. Holding a request itself would keep its buffer alive."""


def watch_start(find_calls: Callable[..., list[Call]], persistent: bool) -> Watch:
    def started(given: Any, request: Any, error: BaseException | None) -> None:
        arguments, options, frame = given
        calls = find_calls(arguments[0], arguments[1:], options, frame) if error is None else []
        if calls:
            operation = _operations.put(request, _Operation(calls, persistent))
            if not persistent:
                operation.start()
            elif calls[0].ordered:
                # Members may start persistent collectives in different orders.
                calls[0].group.doubt()

    return around(HOOK, lambda *given: given, started)


def _requests_in(arguments: Arguments, options: Options) -> Sequence[Any]:
    if arguments and not isinstance(arguments[0], type):
        return arguments[:1]
    requests = argument(arguments, options, 1, "requests", ())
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
            if not operation.persistent:
                del _operations[id(request)]  # A job that keeps its requests must not keep calls.


def _watch_completion(name: str) -> Watch:
    blocks, any_of = name.startswith("wait"), name.endswith(("any", "some"))

    def begin(arguments: Arguments, options: Options, frame: object) -> Any:
        requests = _requests_in(arguments, options)
        return requests, _begin(requests, any_of) if blocks else None

    def end(wait: Any, result: Any, error: BaseException | None) -> None:
        requests, began = wait
        if began:
            _waits.end(began)
        if error is None:
            _settle(requests, name, result)
        elif isinstance(error, Exception):
            _ending.raised_by_framework(error)

    return around(HOOK, begin, end)


def _start(operation: _Operation) -> None:
    operation.finish()
    operation.start()


def _cancel(operation: _Operation) -> None:
    operation.calls[0].group.doubt()  # It will complete, with or without its message.


def _watch_action(action: Callable[[_Operation], None]) -> Watch:
    def apply(requests: Sequence[Any], result: object, error: BaseException | None) -> None:
        for request in requests if error is None else ():
            if id(request) in _operations:
                action(_operations[id(request)])

    return around(HOOK, lambda arguments, options, _: _requests_in(arguments, options), apply)


def install(mpi: Any) -> None:
    for verb in ("Wait", "Test"):
        for name in (verb, f"{verb}all", f"{verb}any", f"{verb}some"):
            replace_method(mpi.Request, name, _watch_completion(name.lower()))
            replace_method(mpi.Request, name.lower(), _watch_completion(name.lower()))
    for name in ("Start", "Startall"):
        replace_method(mpi.Prequest, name, _watch_action(_start))
    for name in ("Cancel", "cancel"):
        replace_method(mpi.Request, name, _watch_action(_cancel))
