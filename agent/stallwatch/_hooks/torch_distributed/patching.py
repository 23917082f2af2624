"""Replacing PyTorch's functions."""

from __future__ import annotations

import inspect

from stallwatch._guard import Hook
from stallwatch._hooks.torch_compiler import uncompiled

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    Function = Callable[..., Any]

HOOK = Hook("torch.distributed")


def replace(owner: Any, name: str, watch: Callable[[Function], Function]) -> None:
    real = getattr(owner, name)
    wrapper = watch(real)
    wrapper.__name__, wrapper.__doc__ = name, real.__doc__
    setattr(owner, name, uncompiled(wrapper))


def bind(function: Function, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """Arguments by name, since versions order them differently."""
    return {**dict(zip(inspect.signature(function).parameters, arguments)), **options}
