"""Gives each communicator a key on which its members agree, without communicating."""

from __future__ import annotations

import itertools
import zlib

from stallwatch import _world
from stallwatch._groups import Group, as_runs
from stallwatch._guard import blind

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Sequence

_mpi: Any = None
_world_now: _world.World | None = None
_has_joined = False
_by_handle: dict[int, tuple[Group | None, Sequence[int]]] = {}
_by_key: dict[str, Group] = {}
_keys_in_use: set[str] = set()

shortcuts: list[dict[int, Any]] = []
"""Caches that hold communicators, to be emptied when one is freed."""


def use(mpi: Any) -> None:
    global _mpi
    _mpi = mpi


def join() -> None:
    global _world_now, _has_joined
    if _has_joined or not _mpi.Is_initialized():
        _world.did_not_join()
        return
    _has_joined = True
    if _mpi.Comm.Get_parent() != _mpi.COMM_NULL:
        _world.stand_aside()  # Spawned by a rank: its world is not the job's.
        return
    comm = _mpi.COMM_WORLD
    _world_now = _world.joined("mpi4py", comm.Get_rank(), comm.Get_size())
    if _world_now is not None:
        everyone = range(_world_now.size)
        _by_handle[comm.py2f()] = Group(_world_now, "world", "world", "order", everyone), everyone


def world_group() -> Group | None:
    return None if _mpi.Is_finalized() else lookup(_mpi.COMM_WORLD)[0]


def lookup(comm: Any) -> tuple[Group | None, Sequence[int]]:
    """Its group, where it can be watched, and the global rank of each of its ranks."""
    if not _has_joined:
        if not _mpi.Is_initialized():
            return None, ()
        _world.joining("mpi4py")  # Another library initialised MPI.
        join()
    return _by_handle.get(comm.py2f()) or register(comm, None)


def _global_ranks(comm: Any) -> list[int]:
    own, world = comm.Get_group(), _mpi.COMM_WORLD.Get_group()
    try:
        return list(own.Translate_ranks(range(own.Get_size()), world))
    finally:
        own.Free()
        world.Free()


def register(comm: Any, parent: Group | None) -> tuple[Group | None, Sequence[int]]:
    if _world_now is None or comm == _mpi.COMM_NULL or _mpi.Is_finalized():
        return None, ()
    ranks = [-1] if comm.Is_inter() else _global_ranks(comm)
    group = None
    if min(ranks) < 0:
        blind("mpi4py: communicators between groups or worlds are not watched")
    else:
        origin = f"{parent.key if parent else ''}{as_runs(ranks)}{ranks[0]}"
        stem = f"{zlib.crc32(origin.encode()):08x}"
        # Making and freeing are both collective, so all members pick the same number, and a
        # job that makes one in every step fills no more of the record than one that doesn't.
        keys = (f"{stem}.{number}" for number in itertools.count())
        key = next(key for key in keys if key not in _keys_in_use)
        _keys_in_use.add(key)
        group = _by_key.get(key)
        if group is None:
            group = _by_key[key] = Group(_world_now, key, "communicator", "order", ranks)
        if parent is None and len(ranks) > 1:
            group.doubt()  # Made out of sight, so members may know it by different keys.
    _by_handle[comm.py2f()] = group, ranks
    return group, ranks


def forget(comm: Any) -> None:
    if comm != _mpi.COMM_WORLD and _mpi.Is_initialized() and not _mpi.Is_finalized():
        group, _ = _by_handle.pop(comm.py2f(), (None, ()))
        if group is not None:
            _keys_in_use.discard(group.key)
        for shortcut in shortcuts:
            shortcut.clear()
