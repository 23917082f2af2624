"""Process groups, under keys on which their members agree."""

from __future__ import annotations

import os
import weakref
import zlib

from stallwatch import _recycling, _waits, _world
from stallwatch._groups import Group, as_runs
from stallwatch._guard import blind
from stallwatch._hooks.torch_distributed import device

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Sequence

FRAMEWORK = "torch.distributed"
_HOST_BACKENDS = {"gloo", "mpi"}
"""Those in which a thread that waits is blocked. The others queue their work on a device."""


class Channel:
    """One backend of one process group. Each backend keeps an order of its own."""

    __slots__ = ("group", "queue", "rank", "ranks")

    def __init__(self, group: Group, ranks: Sequence[int], rank: int, queue: device.Queue | None):
        self.group = group
        self.ranks = ranks
        """The global rank of each of the group's ranks."""
        self.rank = rank
        self.queue = queue


_c10d: Any = None
_world_now: _world.World | None = None
_groups: dict[str, Group] = {}
_other_worlds: set[str] = set()
_channels: weakref.WeakKeyDictionary[Any, dict[Any, Channel | None]] = weakref.WeakKeyDictionary()


def use(c10d: Any) -> None:
    global _c10d
    _c10d = c10d


def default_group() -> Any:
    return _c10d.GroupMember.WORLD


def join() -> bool:
    global _world_now
    leave()
    _world_now = _world.joined(FRAMEWORK, default_group().rank(), default_group().size())
    if type(default_group()) is not _c10d.ProcessGroup:
        blind(f"{FRAMEWORK}: the backend {_c10d.get_backend()} is not supported")
    return _world_now is not None


def leave() -> None:
    global _world_now
    if _world_now is not None:
        _waits.abandon_main_wait()
    _world_now = None
    _groups.clear()
    _channels.clear()
    _other_worlds.clear()
    device.forget()


def _group(world: _world.World, name: str, ranks: Sequence[int], backend: str = "") -> Group:
    # PyTorch numbers groups in the order of their making, whoever their members are.
    key = f"{name}:{zlib.crc32(str(as_runs(ranks)).encode()):08x}:{backend}"
    if key not in _groups:
        is_world = name == getattr(default_group(), "group_name", None)
        label = "world" if is_world else f"group {name[:8]}"
        _groups[key] = Group(world, key, label, "order", sorted(ranks))
    return _groups[key]


def about_to_be_made(name: str | None, ranks: Sequence[int] | None) -> Group | None:
    if _world_now is None or name is None:
        return None
    if not ranks:
        _other_worlds.add(name)  # As trainers connect to inference servers: its ranks are not ours.
    return _group(_world_now, name, ranks) if ranks and _world_now.rank in ranks else None


def _open(process_group: Any, tensor_device: Any) -> Channel | None:
    if _world_now is None or tensor_device.type == "meta":
        return None
    group_ranks = _c10d._world.pg_group_ranks.get(process_group)
    if group_ranks is None or process_group.group_name in _other_worlds:
        blind(f"{FRAMEWORK}: a process group that the job built by hand is not watched")
        return None
    try:
        backend = process_group._get_backend(tensor_device)
    except RuntimeError:
        return None  # PyTorch is about to refuse it.
    backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL
    ranks, name = sorted(group_ranks, key=group_ranks.get), backend.name()
    if name == "fake":
        return None
    on_host = name in _HOST_BACKENDS
    group = _group(_world_now, process_group.group_name, ranks, "" if on_host else name)
    queue = None if on_host else device.queue_for(group, backend)
    return Channel(group, ranks, _world_now.rank, queue)


def channel_of(process_group: Any, tensor_device: Any) -> Channel | None:
    try:
        return _channels[process_group][tensor_device]
    except KeyError:
        channel = _open(process_group, tensor_device)
        _channels.setdefault(process_group, {})[tensor_device] = channel
        return channel


def _forget_destroyed() -> None:
    alive = set(_c10d._world.pg_names.values())
    # The latest may be one that is just being made.
    for key in list(_groups)[:-1]:
        if key.rsplit(":", 2)[0] not in alive:
            device.drop(_groups.pop(key))


def _forget_world() -> None:
    global _world_now
    _world_now = None
    _groups.clear()
    _channels.clear()


_recycling.caches.append(_forget_destroyed)
os.register_at_fork(after_in_child=_forget_world)
