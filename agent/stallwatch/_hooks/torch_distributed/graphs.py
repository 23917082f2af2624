"""Counts the operations in a CUDA graph each time that it is replayed, and not at its capture."""

from __future__ import annotations

from stallwatch._attached import Attached
from stallwatch._guard import Invocation
from stallwatch._hooks.torch_distributed.groups import HOOK
from stallwatch._paths import Path, path_of
from stallwatch._types import Any, Callable, Steps

capturing: list[list[Callable[[Path], None]]] = []
"""For the graph that is being captured, what counts each of its operations."""
_captured = Attached()


def _capture_begin(invocation: Invocation) -> Steps:
    yield
    if invocation.error is None:
        capturing[:] = [_captured.put(invocation.args[0], [])]


def _replay(invocation: Invocation) -> None:
    if operations := _captured.get(id(invocation.args[0])):
        path = path_of(invocation.frame)
        for count in operations:
            count(path)


def install(torch: Any) -> None:
    graph_type = torch.cuda.CUDAGraph
    HOOK.wrap(graph_type, "capture_begin", _capture_begin)
    for name in vars(graph_type).keys() & {"capture_end", "capture_end_pre"}:
        HOOK.wrap(graph_type, name, lambda _: capturing.clear())
    HOOK.wrap(graph_type, "replay", _replay)
