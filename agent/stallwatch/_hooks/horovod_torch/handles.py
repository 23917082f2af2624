"""Knows which operation each of horovod.torch's handles stands for, until it is awaited."""

from __future__ import annotations

import os

from stallwatch import _names
from stallwatch._groups import Call
from stallwatch._guard import Hook
from stallwatch._hooks.torch_compiler import uncompiled
from stallwatch._record import record
from stallwatch._types import Any

HOOK = Hook("horovod.torch", "communication", uncompiled)

pending: dict[int, tuple[Call, int]] = {}
"""By handle: its call, and its name's cell. Those of ``burst`` are not among them."""


class Burst:
    """The gradients of the latest backward pass, which share a call.

    Whoever awaits one takes it from ``cells`` and completes its name. ``settle`` does the rest.
    """

    def __init__(self) -> None:
        self.call: Any = None
        self.cells: dict[int, int] = {}
        self._unsettled = 0

    def add(self, call: Call, handles: list[int], cells: list[int]) -> None:
        """Hold the record's lock."""
        if call is not self.call:
            for handle in list(self.cells):
                self.release(handle)
            self.settle()
            self.call = call
        self.cells.update(zip(handles, cells))
        self._unsettled += len(cells)

    def settle(self) -> None:
        """Count those that have been taken as completions of the call."""
        with record.lock:
            if taken := self._unsettled - len(self.cells):
                self._unsettled -= taken
                _names.count_completions(self.call, taken)

    def release(self, handle: int) -> None:
        """Move a handle to ``pending``, if it is here."""
        with record.lock:
            if cell := self.cells.pop(handle, 0):
                self._unsettled -= 1
                pending[handle] = self.call, cell

    def clear(self) -> None:
        self.call, self._unsettled = None, 0
        self.cells.clear()


burst = Burst()


def forget() -> None:
    burst.clear()
    pending.clear()


os.register_at_fork(after_in_child=forget)
