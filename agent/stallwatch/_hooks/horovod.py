"""Horovod's world and process sets, whichever of its frontends the job uses."""

from __future__ import annotations

import functools
import sys

from stallwatch import _ending, _world
from stallwatch._groups import Group, as_runs
from stallwatch._guard import Hook, blind, hide_wrapper

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HOOK = Hook("horovod")

_basics: Any = None
_world_now: _world.World | None = None
_groups: dict[int, Group] = {}


def group_of(process_set_id: int) -> Group | None:
    group = _groups.get(process_set_id)
    if group is None and _world_now is not None:
        members = _basics._get_process_set_ids_and_ranks().get(process_set_id)
        if members is None:
            return None  # Horovod is about to refuse it.
        label = f"process set {process_set_id}" if process_set_id else "world"
        key = f"{process_set_id}:{hash(tuple(map(tuple, as_runs(members)))) & 0xFFFFFFFF:x}"
        group = _groups[process_set_id] = Group(_world_now, key, label, "name", sorted(members))
    return group


def _joined(basics: Any) -> None:
    global _basics, _world_now
    _basics = basics
    _groups.clear()
    _world_now = _world.joined("horovod", basics.rank(), basics.size())
    if "horovod.mxnet" in sys.modules:
        blind("horovod.mxnet is not supported")


def _left() -> None:
    global _world_now
    _world_now = None
    _groups.clear()


def install(module: Any) -> None:
    basics = module.HorovodBasics
    real_init, real_shutdown = basics.init, basics.shutdown
    real_remove = basics._remove_process_set_impl

    @functools.wraps(real_init)
    def init(self: Any, *arguments: Any, **options: Any) -> Any:
        is_new = _world_now is None
        if is_new:
            HOOK.attempt(_world.joining, "horovod")
        try:
            result = real_init(self, *arguments, **options)
        except BaseException as error:
            HOOK.attempt(_world.did_not_join)
            _ending.raised_by_framework(error)
            hide_wrapper(error)
            raise
        if is_new:
            HOOK.attempt(_joined, self)
        return result

    @functools.wraps(real_shutdown)
    def shutdown(self: Any) -> Any:
        _left()
        return real_shutdown(self)

    @functools.wraps(real_remove)
    def remove(self: Any, process_set_id: int) -> Any:
        _groups.pop(process_set_id, None)
        return real_remove(self, process_set_id)

    basics.init, basics.shutdown, basics._remove_process_set_impl = init, shutdown, remove
