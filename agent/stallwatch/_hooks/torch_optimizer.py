"""Counts the steps of PyTorch's optimizers."""

import sys

from stallwatch._data.steps import optimizer_stepped
from stallwatch._guard import Hook
from stallwatch._hooks.torch_compiler import run_as_written
from stallwatch._types import Any

HOOK = Hook("optimizer steps", "steps")

_torch: Any = None
_is_stepping = False


def _is_dynamo_compiling() -> Any:
    return _torch.compiler.is_dynamo_compiling()


_is_traced = _is_dynamo_compiling
"""Counting would break the graph, so a step that is compiled whole is not counted."""


def _before_step(optimizer: Any, arguments: Any, options: Any) -> None:
    global _is_stepping
    if not _is_traced():
        _is_stepping = True


def _after_step(optimizer: Any, arguments: Any, options: Any) -> None:
    global _is_stepping
    # An optimizer that wraps another, or calls its base class, runs the hooks twice.
    if not _is_traced() and _is_stepping:
        _is_stepping = False
        HOOK.attempt(optimizer_stepped, optimizer)


def install(module: Any) -> None:
    global _torch, _is_traced
    _torch = sys.modules["torch"]
    if hasattr(module, "register_optimizer_step_post_hook"):
        if str(_torch.__version__).startswith(("2.0.", "2.1.", "2.2.")):
            _is_traced = _torch._utils.is_compiling
        module.register_optimizer_step_pre_hook(run_as_written(_before_step))
        module.register_optimizer_step_post_hook(run_as_written(_after_step))
