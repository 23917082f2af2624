"""Counts steps by PyTorch's optimizers."""

from __future__ import annotations

import weakref

from stallwatch import _layout as layout
from stallwatch._guard import Hook
from stallwatch._record import record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HOOK = Hook("optimizer steps", communicates=False)

_steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_stepping = False


def _before_step(*_: object) -> None:
    global _stepping
    _stepping = True


def _count(optimizer: Any) -> None:
    global _stepping
    # An optimizer that wraps another calls the hooks twice, and a GAN has two optimizers.
    if _stepping:
        _stepping = False
        total = record.words[layout.OPTIMIZER_STEPS]
        own = _steps[optimizer] = _steps.get(optimizer, max(total - 1, 0) if _steps else total) + 1
        record.words[layout.OPTIMIZER_STEPS] = max(own, total)


def _after_step(optimizer: Any, *_: object) -> None:
    HOOK.attempt(_count, optimizer)


def install(module: Any) -> None:
    if hasattr(module, "register_optimizer_step_post_hook"):
        module.register_optimizer_step_pre_hook(_before_step)
        module.register_optimizer_step_post_hook(_after_step)
