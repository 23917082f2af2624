"""Keeps ``torch.compile`` out of the probe, whose code it would break graphs on."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, TypeVar

    Function = TypeVar("Function", bound=Callable[..., Any])


def run_as_written(function: Function) -> Function:
    """Calls of it are not compiled, though it may still be traced as part of its caller."""
    frames = getattr(getattr(sys.modules["torch"]._C, "_dynamo", None), "eval_frame", None)
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    elif frames is not None:
        frames.skip_code(function.__code__)
    return function


def uncompiled(function: Function) -> Function:
    """As ``torch.compiler.disable``, without its cost for each call or its seconds of imports."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return run_as_written(function)
