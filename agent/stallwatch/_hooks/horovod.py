"""Horovod's world and process sets, whichever of its frontends the job uses."""

from __future__ import annotations

import os
import sys
import zlib

from stallwatch import _ending, _launch, _names, _waits, _world
from stallwatch._groups import Group, as_runs
from stallwatch._guard import Hook, blind
from stallwatch._replacing import argument, around, replace
from stallwatch._sites import site_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from stallwatch._groups import Call
    from stallwatch._replacing import Arguments, Options, Watch

    Wait = tuple[Call, int, int]
    """The call, its name's cell, and when it began."""

HOOK = Hook("horovod", "communication")

groups: dict[int, Group] = {}
"""By the id of the process set. It is emptied when the rank leaves its world."""

_basics: Any = None
_world_now: _world.World | None = None
_is_initialized = False
_made: dict[str, Group] = {}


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
        if key not in _made:
            _made[key] = Group(_world_now, key, label, "name", sorted(members))
        group = _made[key]
        groups[process_set_id] = group
    return group


def begin_blocking(call: Call, op: str, name: str) -> Wait:
    cell = _names.submit(call, op, name)
    return call, cell, _waits.begin(cell)


def end_blocking(wait: Wait, result: object, error: BaseException | None) -> None:
    call, cell, began = wait
    _waits.end(began)
    _names.complete(call, cell)
    if error is not None:
        _ending.raised_by_framework(error)


def _joining(arguments: Arguments, options: Options, frame: FrameType | None) -> Any:
    global _is_initialized
    if _is_initialized:
        return None
    comm, launch = argument(arguments, options, 1, "comm"), _launch.identify(os.environ)
    if isinstance(comm, (list, tuple, range)) and launch and 0 < len(comm) < launch[1]:
        blind("horovod: a world of only some of the launcher's ranks is not watched")
        _is_initialized = True
        return None
    _world.joining("horovod")
    return arguments[0]


def _joined(basics: Any, result: object, error: BaseException | None) -> None:
    global _basics, _world_now, _is_initialized
    if error is not None:
        _world.did_not_join()
        _ending.raised_by_framework(error)
        return
    _basics, _is_initialized = basics, True
    while _made:
        _names.start_over(_made.popitem()[1], keep_pending=False)  # Frees their room.
    _world_now = _world.joined("horovod", basics.rank(), basics.size())
    if "horovod.mxnet" in sys.modules:
        blind("horovod.mxnet is not supported")


def _left(*_: object) -> None:
    global _world_now, _is_initialized
    _world_now, _is_initialized = None, False
    groups.clear()


def _watch_change(op: str) -> Watch:
    """Every rank must add or remove a process set, whether or not it is a member."""

    def begin(arguments: Arguments, options: Options, frame: FrameType | None) -> Wait | None:
        group = group_of(0)
        return begin_blocking(group.call(site_of(frame), op, "all"), op, op) if group else None

    def end(wait: Wait, result: object, error: BaseException | None) -> None:
        groups.clear()  # Ids are reused.
        end_blocking(wait, result, error)

    return around(HOOK, begin, end)


def install(module: Any) -> None:
    basics = module.HorovodBasics
    replace(basics, "init", around(HOOK, _joining, _joined))
    replace(basics, "shutdown", around(HOOK, _left))
    for op in ("add_process_set", "remove_process_set"):
        if hasattr(basics, f"_{op}_impl"):
            replace(basics, f"_{op}_impl", _watch_change(op))


os.register_at_fork(after_in_child=_left)
os.register_at_fork(after_in_child=_made.clear)
