"""Watches Horovod's world and process sets, whichever of its frontends the job uses."""

from __future__ import annotations

import os
import sys
from functools import partial

from stallwatch import _ending, _launch, _names, _nccl, _waits, _world
from stallwatch._groups import Call, Group, checksum
from stallwatch._guard import Hook, Invocation, blind
from stallwatch._paths import path_of
from stallwatch._types import Any, FrameType, Steps

HOOK = Hook("horovod", "communication")

groups: dict[int, Group] = {}
"""By the id of the process set. It is emptied when the rank leaves its world."""

_basics: Any = None
_is_initialized = False
_made: dict[str, Group] = {}


def is_known_version() -> bool:
    """Check Horovod's version: others order the arguments of their operations differently."""
    version = getattr(sys.modules["horovod"], "__version__", "unknown")
    if not version.startswith("0.28."):
        blind(f"horovod {version} is not supported; 0.28 is")
    return version.startswith("0.28.")


def group_of(process_set: int) -> Group | None:
    if process_set not in groups and (world := _world.current.get("horovod")):
        members = range(world.size)
        if process_set:  # Asking takes a lock, which Horovod keeps while the network is stuck.
            members = _basics._get_process_set_ids_and_ranks().get(process_set, ())
        if world.rank not in members:
            return None
        label = f"process set {process_set}" if process_set else "world"
        key = f"{process_set}:{checksum(members)}"
        # A set that was removed and added again carries on with its counts.
        if key not in _made:
            _made[key] = Group(world, key, label, "name", sorted(members))
        groups[process_set] = _made[key]
    return groups.get(process_set)


def call_of(
    op: str, process_set: int, root: Any, frame: FrameType | None, **details: Any
) -> Call | None:
    """Return the call that counts an operation, or ``None`` if Horovod is about to refuse it."""
    group = group_of(process_set)
    if group is None or (root is not None and root not in group.members):
        return None
    needs, peer = "join" if op == "join" else "all", None if root is None else int(root)
    return group.call(path_of(frame), op, needs, peer, **details)


def blocking(invocation: Invocation, call: Call, op: str, name: str) -> Steps:
    """Count a named operation, and show the thread as waiting for it until the call returns."""
    cell = _names.submit(call, op, name)
    yield from _waits.blocked(cell)
    _names.complete(call, cell)
    _ending.raised_by_framework(invocation.error)


def _init(invocation: Invocation) -> Steps:
    global _basics, _is_initialized
    if _is_initialized:
        return
    comm, launch = invocation.argument(1, "comm"), _launch.identify(os.environ)
    if isinstance(comm, (list, tuple, range)) and launch and 0 < len(comm) < launch[1]:
        blind("horovod: a world of only some of the launcher's ranks is not watched")
        _is_initialized = True
        return
    _world.joining("horovod")
    _nccl.prepare()
    yield
    if invocation.error is not None:
        _world.did_not_join(invocation.error)
        return
    _basics, _is_initialized = invocation.args[0], True
    while _made:
        _names.reset_counts(_made.popitem()[1], keep_pending=False)  # Frees their room.
    _world.joined("horovod", _basics.rank(), _basics.size())
    if "horovod.mxnet" in sys.modules:
        blind("horovod.mxnet is not supported")


def _shutdown(*_: object) -> None:
    global _is_initialized
    _is_initialized = False
    _world.current.pop("horovod", None)
    groups.clear()


def _change_process_sets(op: str, invocation: Invocation) -> Steps:
    """Count adding or removing a set as a collective of the world, since every rank must do it."""
    if call := call_of(op, 0, None, invocation.frame):
        yield from blocking(invocation, call, op, op)
        groups.clear()  # Ids are reused.


def install(module: Any) -> None:
    basics = module.HorovodBasics
    HOOK.wrap(basics, "init", _init)
    HOOK.wrap(basics, "shutdown", _shutdown)
    for op in ("add_process_set", "remove_process_set"):
        if hasattr(basics, f"_{op}_impl"):
            HOOK.wrap(basics, f"_{op}_impl", partial(_change_process_sets, op))


os.register_at_fork(after_in_child=_shutdown)
os.register_at_fork(after_in_child=_made.clear)
