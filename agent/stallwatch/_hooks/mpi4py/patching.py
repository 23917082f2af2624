"""Replaces methods of mpi4py's classes, which refuse plain assignment."""

from __future__ import annotations

import ctypes
import gc

from stallwatch._guard import Hook
from stallwatch._replacing import disguise

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stallwatch._replacing import Watch

HOOK = Hook("mpi4py", "communication")


def replace_method(owner: type, name: str, watch: Watch) -> None:
    """Only if ``owner`` itself defines it."""
    (methods,) = gc.get_referents(owner.__dict__)
    if name in methods:
        methods[name] = disguise(methods[name], watch, owner)
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
