"""Notes when PyTorch or safetensors has saved a model's or an optimizer's state, on any thread."""

from __future__ import annotations

import sys
from functools import partial
from itertools import islice

from stallwatch._guard import Hook, Invocation
from stallwatch._phases import checkpoint_completed
from stallwatch._types import Any, Steps

HOOK = Hook("the age of checkpoints")

_MOST_KEYS = 32
_DEEPEST = 2
_STATE_KEYS = ("weight", "bias", "param_groups")


def _holds_state(saved: object, depth: int = 0) -> bool:
    """Tell a checkpoint from other things that a job saves, such as its predictions."""
    if issubclass(type(saved), sys.modules["torch.nn"].Module):
        return True
    return (
        isinstance(saved, dict)
        and depth <= _DEEPEST
        and any(
            (type(key) is str and key.rpartition(".")[2] in _STATE_KEYS)
            or _holds_state(value, depth + 1)
            for key, value in list(islice(dict.items(saved), _MOST_KEYS))
        )
    )


def _completes(invocation: Invocation) -> Steps:
    yield
    if invocation.error is None:
        checkpoint_completed()


def _save(parameter: str, invocation: Invocation) -> Steps | None:
    return _completes(invocation) if _holds_state(invocation.argument(0, parameter)) else None


def install(module: Any) -> None:
    for name, parameter in (("_save", "obj"), ("save_file", "tensors")):
        if hasattr(module, name):
            HOOK.wrap(module, name, partial(_save, parameter))
    # A distributed checkpoint is complete once its coordinator has written the metadata.
    for name in ("_FileSystemWriter", "FileSystemWriter"):
        if "finish" in getattr(getattr(module, name, None), "__dict__", ()):
            HOOK.wrap(getattr(module, name), "finish", _completes)
