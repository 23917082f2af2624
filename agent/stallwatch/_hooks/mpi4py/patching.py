"""Replaces methods of mpi4py's classes, which refuse plain assignment."""

from __future__ import annotations

import ctypes
import functools
import gc

from stallwatch._guard import Hook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    Method = Callable[..., Any]

HOOK = Hook("mpi4py")


def replace(owner: type, name: str, watch: Callable[..., Method], *details: Any) -> None:
    """Put ``watch(method, *details)`` in the method's place, if ``owner`` itself defines it."""
    (methods,) = gc.get_referents(owner.__dict__)
    real = methods.get(name)
    if real is None:
        return
    function = real.__func__ if isinstance(real, classmethod) else real
    wrapper = functools.wraps(function)(watch(function, *details))
    methods[name] = classmethod(wrapper) if isinstance(real, classmethod) else wrapper
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def argument(
    arguments: tuple[Any, ...], options: dict[str, Any], position: int, name: str, default: Any
) -> Any:
    return arguments[position] if len(arguments) > position else options.get(name, default)
