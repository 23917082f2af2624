"""torch.distributed, and with it DDP, FSDP and the libraries that are built on them.

Nothing is hooked until the job calls ``init_process_group``.
"""

from __future__ import annotations

import atexit
import sys

from stallwatch import _ending, _waits, _world
from stallwatch._guard import blind
from stallwatch._hooks import torch_autograd
from stallwatch._hooks.torch_distributed import dispatcher, groups, handles, native_waits, workers
from stallwatch._hooks.torch_distributed.patching import HOOK, bind, replace
from stallwatch._replacing import around
from stallwatch._sites import site_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from stallwatch._replacing import Arguments, Function, Options

__all__ = ["HOOK", "install"]

_operations_hooked = False


def _hook_operations() -> None:
    global _operations_hooked
    if _operations_hooked:
        return
    _operations_hooked = True
    torch = sys.modules["torch"]
    if not dispatcher.is_supported(torch):
        blind(f"torch {torch.__version__} is not supported; 2.5 and later are")
        return
    atexit.register(workers.HOOK.attempt, workers.settle)
    handles.install(torch)
    native_waits.install(torch)
    dispatcher.install(torch)
    torch_autograd.HOOK.attempt(torch_autograd.install)


def _watch_init(real: Function) -> Function:
    def joining(arguments: Arguments, options: Options, frame: FrameType | None) -> bool | None:
        given = bind(real, arguments, options)
        # The fake backend plays one rank of a world that does not exist.
        if groups.default_group() is not None or str(given.get("backend")).lower() == "fake":
            return None
        _world.joining(groups.FRAMEWORK, given.get("rank"), given.get("world_size"))
        return True

    return around(HOOK, joining, _joined)(real)


def _joined(_: bool, result: None, error: BaseException | None) -> None:
    if error is not None:
        _world.did_not_join()
        _ending.raised_by_framework(error)
    elif groups.join():
        _hook_operations()


def _setting_default_group(arguments: Arguments, *_: object) -> None:
    if arguments == (None,):
        groups.leave()


def _watch_new_group(real: Function) -> Function:
    """Gloo connects a new group's members to each other, so making one is its first collective."""

    def connecting(arguments: Arguments, options: Options, frame: FrameType | None) -> Any:
        given = bind(real, arguments, options)
        group = groups.about_to_be_made(given.get("group_name"), given.get("global_ranks_in_group"))
        call = group and group.call(site_of(frame), "new_group", "all", blocking=True)
        return call, call and _waits.begin(call.submit())

    # Gloo's threads must be settled at the end, even if the other hook is off by then.
    adopting = around(workers.HOOK, lambda *_: workers.all_threads(), workers.adopt_since)
    return around(HOOK, connecting, _connected)(adopting(real))


def _connected(wait: Any, result: object, error: BaseException | None) -> None:
    if wait[0]:
        _waits.end(wait[1])
    if isinstance(error, Exception):
        _ending.raised_by_framework(error)


def install(c10d: Any) -> None:
    groups.use(c10d)
    replace(c10d, "init_process_group", _watch_init)
    replace(c10d, "_update_default_pg", around(HOOK, _setting_default_group))
    replace(c10d, "_new_process_group_helper", _watch_new_group)
    replace(c10d, "destroy_process_group", around(workers.HOOK, lambda *_: workers.settle()))
