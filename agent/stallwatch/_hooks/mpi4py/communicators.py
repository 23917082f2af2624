"""Gives each communicator a key on which its members agree, without communicating."""

from __future__ import annotations

import zlib

from stallwatch import _recycling, _world
from stallwatch._groups import Group, as_runs
from stallwatch._layout import OUTSIDER
from stallwatch._types import Any, Sequence

_MOST_FREED = 16384

mpi: Any = None
_has_joined = False
_by_handle: dict[int, tuple[Group | None, Sequence[int]]] = {}
_numbers_in_use: dict[str, int] = {}
"""By the stem of a key, one bit for each number."""
_freed: dict[str, Group] = {}
"""A new communicator that gets one of these keys carries on with its counts."""
_has_lost_counts = False

shortcuts: list[dict[int, Any]] = []
"""Caches that hold communicators, to be emptied when one is freed."""


def join() -> None:
    global _has_joined
    if _has_joined or not mpi.Is_initialized():
        _world.did_not_join()
        return
    _has_joined = True
    if mpi.Comm.Get_parent() != mpi.COMM_NULL:
        _world.become_helper()  # Spawned by a rank: its world is not the job's.
        return
    comm = mpi.COMM_WORLD
    if world := _world.joined("mpi4py", comm.Get_rank(), comm.Get_size()):
        everyone = range(world.size)
        _by_handle[comm.py2f()] = Group(world, "world", "world", "order", everyone), everyone


def lookup(comm: Any) -> tuple[Group | None, Sequence[int]]:
    """Return its group, if it can be watched, and the global ranks that it addresses."""
    if not isinstance(comm, mpi.Comm) or not (_has_joined or mpi.Is_initialized()):
        return None, ()
    if not _has_joined:
        _world.joining("mpi4py")  # Another library initialised MPI.
        join()
    return _by_handle.get(comm.py2f()) or register(comm, None)


def _global_ranks(own: Any) -> list[int]:
    """Return the global ranks of an MPI group, and free it."""
    world = mpi.COMM_WORLD.Get_group()
    try:
        ranks = own.Translate_ranks(range(own.Get_size()), world)
        return [OUTSIDER if rank == mpi.UNDEFINED else rank for rank in ranks]
    finally:
        own.Free()
        world.Free()


def _take_key(origin: str) -> str:
    """Pick the lowest free key. Making and freeing are collective, so all members pick the same.

    A job that makes one in every step then fills no more of the record than one that doesn't.
    """
    stem = f"{zlib.crc32(origin.encode()):08x}"
    in_use = _numbers_in_use.get(stem, 0)
    lowest_free = ~in_use & (in_use + 1)
    _numbers_in_use[stem] = in_use | lowest_free
    return f"{stem}.{lowest_free.bit_length() - 1}"


def register(comm: Any, parent: str | None) -> tuple[Group | None, Sequence[int]]:
    """Give a communicator its group. ``parent`` is a key, or ``None`` if it was made unseen."""
    world = _world.current.get("mpi4py")
    if world is None or comm == mpi.COMM_NULL or mpi.Is_finalized():
        return None, ()
    local = _global_ranks(comm.Get_group())
    remote = _global_ranks(comm.Get_remote_group()) if comm.Is_inter() else []
    sides = sorted((side[0], as_runs(side)) for side in (local, remote) if side)
    key = _take_key(f"{parent or ''}{sides}")
    group = _freed.pop(key, None)
    if group is None:
        members = sorted({*local, *remote})
        label = "intercommunicator" if remote else "communicator"
        group = Group(world, key, label, "order", members, sorted(set(remote)))
        if _has_lost_counts:
            group.mark_inexact()
    if parent is None and len(group.members) > 1:
        group.mark_inexact()  # Its members may know it by different keys.
    found = _by_handle[comm.py2f()] = group, remote or local
    return found


def forget(comm: Any) -> None:
    global _has_lost_counts
    is_running = mpi.Is_initialized() and not mpi.Is_finalized()
    if not isinstance(comm, mpi.Comm) or comm == mpi.COMM_WORLD or not is_running:
        return
    group = _by_handle.pop(comm.py2f(), (None, ()))[0]
    if group is not None:
        stem, _, number = group.key.partition(".")
        _numbers_in_use[stem] &= ~(1 << int(number))
        if not _numbers_in_use[stem]:
            del _numbers_in_use[stem]
        _freed[group.key] = group
        if len(_freed) > _MOST_FREED:
            del _freed[next(iter(_freed))]
            _has_lost_counts = True
    _empty_shortcuts()


def _empty_shortcuts() -> None:
    for shortcut in shortcuts:
        shortcut.clear()


_recycling.caches.append(_empty_shortcuts)
