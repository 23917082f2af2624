"""PyTorch's ``Join``, inside which ranks may rightly have different numbers of batches."""

from __future__ import annotations

from stallwatch._data.loaders import joins
from stallwatch._guard import Hook
from stallwatch._replacing import around, replace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from stallwatch._replacing import Arguments

HOOK = Hook("Join", None)


def _enter(arguments: Arguments, *_: object) -> None:
    if getattr(arguments[0], "_enable", True):
        joins.add(id(arguments[0]))


def install(module: Any) -> None:
    replace(module.Join, "__enter__", around(HOOK, _enter))
    replace(module.Join, "__exit__", around(HOOK, lambda given, *_: joins.discard(id(given[0]))))
