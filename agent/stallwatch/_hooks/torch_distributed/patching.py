"""Replacing PyTorch's functions."""

from __future__ import annotations

import inspect

from stallwatch import _replacing
from stallwatch._guard import Hook
from stallwatch._hooks.torch_compiler import uncompiled

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from stallwatch._replacing import Function, Watch

HOOK = Hook("torch.distributed", "communication")


def replace(owner: Any, name: str, watch: Watch) -> None:
    _replacing.replace(owner, name, lambda real: uncompiled(watch(real)))


def bind(function: Function, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """Arguments by name, since versions order them differently."""
    return {**dict(zip(inspect.signature(function).parameters, arguments)), **options}
