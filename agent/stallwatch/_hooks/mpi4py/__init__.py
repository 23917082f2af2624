"""Watches mpi4py, by replacing methods in its own classes.

Subclasses would miss every communicator that mpi4py makes itself, and change what ``type``,
pickle and C extensions see.
"""

from __future__ import annotations

import os
import sys

from stallwatch import _ending, _launch, _waits, _world
from stallwatch._guard import Invocation, blind
from stallwatch._hooks.mpi4py import collectives, communicators, messages, requests
from stallwatch._hooks.mpi4py.patching import HOOK, wrap_method
from stallwatch._layout import OTHER_OPERATIONS
from stallwatch._paths import path_of
from stallwatch._record import record
from stallwatch._sites import site_of
from stallwatch._types import Any, Steps

__all__ = ["HOOK", "before_import", "install"]

_ONE_SIDED = ("Fence", "Complete", "Wait", "Put", "Rput", "Accumulate", "Raccumulate")
"""These are progress, though no wait is known in them. Reading may be a mere poll."""


def before_import() -> None:
    """Show the rank as joining: importing ``mpi4py.MPI`` initialises MPI, and waits for all."""
    if getattr(sys.modules["mpi4py"].rc, "initialize", True) and not _launch.is_spawned(os.environ):
        _world.joining("mpi4py")


def _init(_: Invocation) -> Steps:
    if not _launch.is_spawned(os.environ):
        _world.joining("mpi4py")
    yield
    communicators.join()


def _finalize(invocation: Invocation) -> Steps:
    mpi = communicators.mpi
    if not mpi.Is_finalized() and (group := communicators.lookup(mpi.COMM_WORLD)[0]):
        call = group.call(path_of(invocation.frame), "Finalize", "leave", blocking=True)
        yield from _waits.blocked(call.submit())


def _abort(invocation: Invocation) -> None:
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    if error is not None:
        _ending.failed(error)
    elif "failure" not in record.facts:
        _ending.aborted(site_of(invocation.frame).where)


def _one_sided(_: Invocation) -> Steps:
    yield
    record.words[OTHER_OPERATIONS] += 1


def install(mpi: Any) -> None:
    version = sys.modules["mpi4py"].__version__
    communicators.mpi = mpi
    if mpi.Is_initialized():
        communicators.join()
    if version.partition(".")[0] != "4":
        blind(f"mpi4py {version} is not supported; 4 is")
        return
    HOOK.wrap(mpi, "Init", _init)
    HOOK.wrap(mpi, "Init_thread", _init)
    HOOK.wrap(mpi, "Finalize", _finalize)
    wrap_method(mpi.Comm, "Abort", _abort)
    for name in _ONE_SIDED:
        wrap_method(mpi.Win, name, _one_sided)
    collectives.install(mpi)
    messages.install(mpi)
    requests.install(mpi)
