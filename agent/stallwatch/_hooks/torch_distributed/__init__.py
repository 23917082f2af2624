"""torch.distributed, and with it DDP, FSDP and the libraries that are built on them.

Nothing is hooked until the job calls ``init_process_group``.
"""

from __future__ import annotations

import atexit
import functools
import sys

from stallwatch import _ending, _waits, _world
from stallwatch._guard import blind, hide_wrapper
from stallwatch._hooks.torch_distributed import dispatcher, groups, handles, native_waits, workers
from stallwatch._hooks.torch_distributed.patching import HOOK, bind, replace
from stallwatch._sites import site_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable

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


def _joining(given: dict[str, Any]) -> bool:
    # The fake backend plays one rank of a world that does not exist.
    if groups.default_group() is not None or str(given.get("backend")).lower() == "fake":
        return False
    _world.joining(groups.FRAMEWORK, given.get("rank"), given.get("world_size"))
    return True


def _joined() -> None:
    if groups.join():
        _hook_operations()


def _watch_init(real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def init_process_group(*arguments: Any, **options: Any) -> Any:
        is_joining = HOOK.attempt(lambda: _joining(bind(real, arguments, options)))
        try:
            result = real(*arguments, **options)
        except BaseException as error:
            if is_joining:
                HOOK.attempt(_world.did_not_join)
                _ending.raised_by_framework(error)
            hide_wrapper(error)
            raise
        if is_joining:
            HOOK.attempt(_joined)
        return result

    return init_process_group


def _watch_default_group(real: Callable[[Any], None]) -> Callable[[Any], None]:
    def update_default_group(process_group: Any) -> None:
        if process_group is None:
            HOOK.attempt(groups.leave)
        real(process_group)

    return update_default_group


def _begin_connecting(given: dict[str, Any], frame: FrameType | None) -> int | None:
    group = groups.about_to_be_made(given.get("group_name"), given.get("global_ranks_in_group"))
    if group is None:
        return None
    return _waits.begin(group.call(site_of(frame), "new_group", "all", blocking=True).submit())


def _watch_new_group(real: Callable[..., Any]) -> Callable[..., Any]:
    """Gloo connects a new group's members to each other, so making one is its first collective."""

    @functools.wraps(real)
    def new_group(*arguments: Any, **options: Any) -> Any:
        frame = sys._getframe().f_back
        began = HOOK.attempt(lambda: _begin_connecting(bind(real, arguments, options), frame))
        threads = workers.HOOK.attempt(workers.all_threads)
        try:
            return real(*arguments, **options)
        except Exception as error:
            _ending.raised_by_framework(error)
            hide_wrapper(error)
            raise
        finally:
            if began:
                HOOK.attempt(_waits.end, began)
            workers.HOOK.attempt(workers.adopt_since, threads)

    return new_group


def _watch_destroy(real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def destroy_process_group(*arguments: Any, **options: Any) -> Any:
        try:
            workers.HOOK.attempt(workers.settle)
            return real(*arguments, **options)
        except BaseException as error:
            hide_wrapper(error)
            raise

    return destroy_process_group


def install(c10d: Any) -> None:
    groups.use(c10d)
    replace(c10d, "init_process_group", _watch_init)
    replace(c10d, "_update_default_pg", _watch_default_group)
    replace(c10d, "_new_process_group_helper", _watch_new_group)
    replace(c10d, "destroy_process_group", _watch_destroy)
