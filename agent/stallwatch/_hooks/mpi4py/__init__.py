"""mpi4py.

Its methods are replaced in its own classes. Subclasses would miss every communicator that
mpi4py makes itself, and change what ``type``, pickle and C extensions see.
"""

from __future__ import annotations

import os
import sys

from stallwatch import _ending, _launch, _waits, _world
from stallwatch._guard import blind
from stallwatch._hooks.mpi4py import collectives, communicators, messages, requests
from stallwatch._hooks.mpi4py.patching import HOOK, replace_method
from stallwatch._layout import OTHER_OPERATIONS
from stallwatch._record import record
from stallwatch._replacing import around, replace
from stallwatch._sites import site_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from stallwatch._replacing import Arguments, Options

__all__ = ["HOOK", "before_import", "install"]

_ONE_SIDED = ("Fence", "Complete", "Wait", "Put", "Rput", "Accumulate", "Raccumulate")
"""These are progress, though no wait is known in them. Reading may be a mere poll."""


def before_import() -> None:
    """Importing ``mpi4py.MPI`` initialises MPI, which waits for every rank."""
    if getattr(sys.modules["mpi4py"].rc, "initialize", True):
        _initialising()


def _initialising(*_: object) -> bool:
    if not _launch.is_spawned(os.environ):
        _world.joining("mpi4py")
    return True


def _begin_leaving(arguments: Arguments, options: Options, frame: FrameType | None) -> Any:
    group = communicators.world_group()
    call = group and group.call(site_of(frame), "Finalize", "leave", blocking=True)
    return call and (call, _waits.begin(call.submit()))


def _aborting(arguments: Arguments, options: Options, frame: FrameType | None) -> None:
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    if error is not None:
        _ending.failed(error)
    elif "failure" not in record.facts:
        _ending.aborted(site_of(frame).where)


def _count_one_sided(*_: object) -> None:
    record.words[OTHER_OPERATIONS] += 1


def install(mpi: Any) -> None:
    version = sys.modules["mpi4py"].__version__
    communicators.use(mpi)
    if mpi.Is_initialized():
        communicators.join()
    if version.partition(".")[0] != "4":
        blind(f"mpi4py {version} is not supported; 4 is")
        return
    for name in ("Init", "Init_thread"):
        replace(mpi, name, around(HOOK, _initialising, lambda *_: communicators.join()))
    replace(mpi, "Finalize", around(HOOK, _begin_leaving, lambda wait, *_: _waits.end(wait[1])))
    replace_method(mpi.Comm, "Abort", around(HOOK, _aborting))
    for name in _ONE_SIDED:
        replace_method(mpi.Win, name, around(HOOK, after=_count_one_sided))
    collectives.install(mpi)
    messages.install(mpi)
    requests.install(mpi)
