"""mpi4py.

Its methods are replaced in its own classes. Subclasses would miss every communicator that
mpi4py makes itself, and change what ``type``, pickle and C extensions see.
"""

from __future__ import annotations

import functools
import sys

from stallwatch import _ending, _waits, _world
from stallwatch._guard import blind, hide_wrapper
from stallwatch._hooks.mpi4py import collectives, communicators, messages, requests
from stallwatch._hooks.mpi4py.patching import HOOK, replace
from stallwatch._record import record
from stallwatch._sites import site_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable

__all__ = ["HOOK", "before_import", "install"]


def before_import() -> None:
    """Importing ``mpi4py.MPI`` initialises MPI, which waits for every rank."""
    if getattr(sys.modules["mpi4py"].rc, "initialize", True):
        _world.joining("mpi4py")


def _watch_init(real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def init(*arguments: Any, **options: Any) -> Any:
        HOOK.attempt(_world.joining, "mpi4py")
        try:
            return real(*arguments, **options)
        finally:
            HOOK.attempt(communicators.join)

    return init


def _begin_leaving(frame: FrameType | None) -> int | None:
    group = communicators.world_group()
    if group is None:
        return None
    return _waits.begin(group.call(site_of(frame), "Finalize", "leave", blocking=True).submit())


def _watch_finalize(real: Callable[[], None]) -> Callable[[], None]:
    @functools.wraps(real)
    def finalize() -> None:
        began = HOOK.attempt(_begin_leaving, sys._getframe().f_back)
        try:
            real()
        except BaseException as error:
            hide_wrapper(error)
            raise
        finally:
            if began:
                HOOK.attempt(_waits.end, began)

    return finalize


def _aborting(frame: FrameType | None) -> None:
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    if error is not None:
        _ending.failed(error)
    elif "failure" not in record.facts:
        _ending.aborted(site_of(frame).where)


def _watch_abort(real: Callable[..., Any]) -> Callable[..., Any]:
    def abort(*arguments: Any, **options: Any) -> Any:
        HOOK.attempt(_aborting, sys._getframe().f_back)
        return real(*arguments, **options)

    return abort


def install(mpi: Any) -> None:
    version = sys.modules["mpi4py"].__version__
    communicators.use(mpi)
    if mpi.Is_initialized():
        communicators.join()
    if version.partition(".")[0] != "4":
        blind(f"mpi4py {version} is not supported; 4 is")
        return
    mpi.Init, mpi.Init_thread = _watch_init(mpi.Init), _watch_init(mpi.Init_thread)
    mpi.Finalize = _watch_finalize(mpi.Finalize)
    replace(mpi.Comm, "Abort", _watch_abort)
    collectives.install(mpi)
    messages.install(mpi)
    requests.install(mpi)
