"""Replaces methods of mpi4py's classes, which refuse plain assignment."""

from __future__ import annotations

import ctypes
import gc

from stallwatch._guard import Hook, Invocation
from stallwatch._replacing import make_replacement
from stallwatch._types import Callable, Function, Steps

HOOK = Hook("mpi4py", "communication")


def replace_method(owner: type, name: str, wrap: Callable[[Function], Function]) -> None:
    """Put ``wrap(original)`` in a class, if that class itself defines the method."""
    (methods,) = gc.get_referents(owner.__dict__)
    if name in methods:
        methods[name] = make_replacement(methods[name], wrap, owner)
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def wrap_method(owner: type, name: str, interceptor: Callable[[Invocation], Steps | None]) -> None:
    replace_method(owner, name, lambda real: HOOK.intercept(real, interceptor))
