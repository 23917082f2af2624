"""Notes when PyTorch's ``Join`` is open: inside it, ranks may rightly have uneven batches."""

from stallwatch._data.loaders import joins
from stallwatch._guard import Hook, Invocation
from stallwatch._types import Any

HOOK = Hook("Join")


def _enter(invocation: Invocation) -> None:
    if getattr(invocation.args[0], "_enable", True):
        joins.add(id(invocation.args[0]))


def install(module: Any) -> None:
    HOOK.wrap(module.Join, "__enter__", _enter)
    HOOK.wrap(module.Join, "__exit__", lambda invocation: joins.discard(id(invocation.args[0])))
