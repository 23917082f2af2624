"""PyTorch's ``Join``, inside which ranks may rightly have different numbers of batches."""

from __future__ import annotations

import functools

from stallwatch._data.loaders import joins
from stallwatch._guard import Hook, hide_wrapper

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HOOK = Hook("Join", communicates=False)


def install(module: Any) -> None:
    real_enter, real_exit = module.Join.__enter__, module.Join.__exit__

    @functools.wraps(real_enter)
    def __enter__(self: Any) -> Any:
        if getattr(self, "_enable", True):
            joins.append(id(self))
        return real_enter(self)

    @functools.wraps(real_exit)
    def __exit__(self: Any, *arguments: Any) -> Any:
        if id(self) in joins:
            joins.remove(id(self))
        try:
            return real_exit(self, *arguments)
        except BaseException as error:
            hide_wrapper(error)
            raise

    module.Join.__enter__, module.Join.__exit__ = __enter__, __exit__
