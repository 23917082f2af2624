"""Keeps ``torch.compile`` out of the probe, whose code it would break graphs on."""

from __future__ import annotations

import sys
from types import CodeType, FunctionType

from stallwatch._types import Any, Function, Iterator

_marked: set[str] = set()


def _code_in(owner: Any, module: str) -> Iterator[CodeType]:
    """Yield the code objects that ``module`` defines within a module, a class or a function."""
    if isinstance(owner, CodeType):
        yield owner
        inner: list[Any] = [each for each in owner.co_consts if isinstance(each, CodeType)]
    elif isinstance(owner, FunctionType):
        inner = [owner.__code__]
    else:
        members = [each for each in vars(owner).values() if type(each) in (type, FunctionType)]
        inner = [each for each in members if each.__module__ == module]
    for each in inner:
        yield from _code_in(each, module)


def run_as_written(function: Function) -> Function:
    """Keep a function's calls from being compiled. It may still be traced as part of its caller."""
    dynamo = getattr(getattr(sys.modules.get("torch"), "_C", None), "_dynamo", None)
    frames: Any = getattr(dynamo, "eval_frame", None)
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    elif frames is not None:
        # Older versions skip a frame but not what it calls, so all of the probe is marked.
        for name in [name for name in list(sys.modules) if name.startswith("stallwatch._")]:
            if name not in _marked:
                _marked.add(name)
                for code in _code_in(sys.modules[name], name):
                    frames.skip_code(code)
        frames.skip_code(function.__code__)
    return function


def uncompiled(function: Function) -> Function:
    """Do as ``torch.compiler.disable``, without its cost for each call or its slow imports."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return run_as_written(function)
