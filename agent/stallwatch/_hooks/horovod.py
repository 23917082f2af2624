"""Horovod's world and process sets, whichever of its frontends the job uses."""

from __future__ import annotations

import functools
import os
import sys
import zlib

from stallwatch import _ending, _launch, _names, _waits, _world
from stallwatch._groups import Group, as_runs
from stallwatch._guard import Hook, blind, hide_wrapper
from stallwatch._sites import site_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable

    from stallwatch._groups import Call

HOOK = Hook("horovod")

groups: dict[int, Group] = {}
"""By the id of the process set. It is emptied when the rank leaves its world."""

_basics: Any = None
_world_now: _world.World | None = None
_is_initialized = False
_made: list[Group] = []


def is_known_version() -> bool:
    """Other versions order the arguments of their operations differently."""
    version = getattr(sys.modules["horovod"], "__version__", "unknown")
    if not version.startswith("0.28."):
        blind(f"horovod {version} is not supported; 0.28 is")
    return version.startswith("0.28.")


def _members_of(process_set_id: int, world: _world.World) -> Any:
    if process_set_id == 0:  # Asking takes a lock, which Horovod keeps while the network is stuck.
        return range(world.size)
    return _basics._get_process_set_ids_and_ranks().get(process_set_id, ())


def group_of(process_set_id: int) -> Group | None:
    group = groups.get(process_set_id)
    if group is None and _world_now is not None:
        members = _members_of(process_set_id, _world_now)
        if _world_now.rank not in members:
            return None  # Horovod is about to refuse it.
        label = f"process set {process_set_id}" if process_set_id else "world"
        key = f"{process_set_id}:{zlib.crc32(str(as_runs(members)).encode()):08x}"
        # A set that was removed and added again carries on with its counts.
        group = next((made for made in _made if made.key == key), None)
        if group is None:
            group = Group(_world_now, key, label, "name", sorted(members))
            _made.append(group)
        groups[process_set_id] = group
    return group


def begin_blocking(call: Call, op: str, name: str) -> tuple[Call, int, int]:
    cell = _names.submit(call, op, name)
    return call, cell, _waits.begin(cell)


def end_blocking(call: Call, cell: int, began: int) -> None:
    _waits.end(began)
    _names.complete(call, cell)


def _joining(comm: Any = None, *_: object) -> bool:
    launch = _launch.identify(os.environ)
    if isinstance(comm, (list, tuple, range)) and launch and 0 < len(comm) < launch[1]:
        blind("horovod: a world of only some of the launcher's ranks is not watched")
        return False
    _world.joining("horovod")
    return True


def _joined(basics: Any) -> None:
    global _basics, _world_now
    _basics = basics
    while _made:
        _names.start_over(_made.pop(), keep_pending=False)  # Gives their room to the new world.
    _world_now = _world.joined("horovod", basics.rank(), basics.size())
    if "horovod.mxnet" in sys.modules:
        blind("horovod.mxnet is not supported")


def _left() -> None:
    global _world_now, _is_initialized
    _world_now, _is_initialized = None, False
    groups.clear()


def _watch_init(real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def init(self: Any, *arguments: Any, **options: Any) -> Any:
        global _is_initialized
        is_joining = not _is_initialized and HOOK.attempt(_joining, *arguments, options.get("comm"))
        try:
            result = real(self, *arguments, **options)
        except BaseException as error:
            HOOK.attempt(_world.did_not_join)
            _ending.raised_by_framework(error)
            hide_wrapper(error)
            raise
        _is_initialized = True
        if is_joining:
            HOOK.attempt(_joined, self)
        return result

    return init


def _watch_shutdown(real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def shutdown(self: Any) -> Any:
        _left()
        return real(self)

    return shutdown


def _begin_change(op: str, frame: FrameType | None) -> tuple[Call, int, int] | None:
    group = group_of(0)
    return begin_blocking(group.call(site_of(frame), op, "all"), op, op) if group else None


def _watch_change(real: Callable[..., Any], op: str) -> Callable[..., Any]:
    """Every rank must add or remove a process set, whether or not it is a member."""

    @functools.wraps(real)
    def change(*arguments: Any, **options: Any) -> Any:
        wait = HOOK.attempt(_begin_change, op, sys._getframe().f_back)
        try:
            return real(*arguments, **options)
        except BaseException as error:
            _ending.raised_by_framework(error)
            hide_wrapper(error)
            raise
        finally:
            groups.clear()  # Ids are reused.
            if wait:
                HOOK.attempt(end_blocking, *wait)

    return change


def install(module: Any) -> None:
    basics = module.HorovodBasics
    basics.init, basics.shutdown = _watch_init(basics.init), _watch_shutdown(basics.shutdown)
    for op in ("add_process_set", "remove_process_set"):
        if hasattr(basics, f"_{op}_impl"):
            setattr(basics, f"_{op}_impl", _watch_change(getattr(basics, f"_{op}_impl"), op))


os.register_at_fork(after_in_child=_left)
os.register_at_fork(after_in_child=_made.clear)
