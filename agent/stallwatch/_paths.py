"""Knows a collective by its whole call path, with the frames of libraries.

A rank stores only positions. The sidecar reads the source around them.
"""

from __future__ import annotations

import itertools
import os
from _thread import _local, get_native_id
from _weakref import ref  # weakref itself is slow to import

from stallwatch import _recycling, _threads
from stallwatch._files import is_probe_file
from stallwatch._record import record
from stallwatch._sites import FOLDER, Site, backward_callers, is_users, site_of
from stallwatch._types import Any, CodeType, FrameType

_DEEPEST = 256
_MOST_STACKS = 8192


class Path:
    """One frame, and through ``caller`` all those outside it. Equal paths are one object."""

    __slots__ = ("__weakref__", "caller", "depth", "number", "site")

    def __init__(self, number: int, caller: Path | None) -> None:
        self.number = number
        self.caller = caller
        self.depth: int = caller.depth + 1 if caller else 1
        self.site: Site | None = None


class _Origin(_local):
    """What lies outside a thread's own frames. Each thread finds out once."""

    def __init__(self) -> None:
        thread = _threads.side_thread()
        self.starter = _starters.get(id(thread), (None, None))[1]
        self.runs_backward = thread is None and get_native_id() != os.getpid()


NOWHERE = Path(-1, None)

_numbers = itertools.count()
_paths: dict[tuple[int, str, int, str], Path] = {}
_by_stack: dict[int, Path] = {}
_codes: dict[int, object] = {}
"""Those of ``_by_stack``, held so that their ids are never another's."""
_starters: dict[int, tuple[object, Path]] = {}
_origin = _Origin()


def path_of(start: FrameType | None) -> Path:
    """Return the path of a frame. In a thread it goes on with whoever gave that its work."""
    if backward_callers and _origin.runs_backward:
        for caller in backward_callers[:1]:
            if caller not in frames_from(start):
                return _look_up(_look_up(None, caller), start)
    return _look_up(_origin.starter, start)


def _look_up(outer: Path | None, start: FrameType | None) -> Path:
    stack, frame = [outer.number if outer else -1], start
    while frame is not None:
        stack += id(frame.f_code), frame.f_lasti
        frame = frame.f_back
    key = hash(tuple(stack))
    return _by_stack.get(key) or _intern(key, outer, start)


def frames_from(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _intern(key: int, outer: Path | None, start: FrameType | None) -> Path:
    frames = frames_from(start)
    with record.lock:
        _recycling.make_room()
        if _recycling.is_crowded("frame"):
            return NOWHERE
        if len(_by_stack) >= _MOST_STACKS:  # Code that is loaded again has the same paths.
            _forget_stacks()
        path = outer
        own = [frame for frame in frames if not is_probe_file(frame.f_code.co_filename)]
        for frame in reversed(own[:_DEEPEST]):
            path = _extend(path, frame.f_code, frame)
        if path is None or path is NOWHERE:
            return NOWHERE
        if path.site is None:
            has_own = any(map(is_users, own))
            path.site = outer.site if outer and not has_own else site_of(start)
        _codes.update((id(frame.f_code), frame.f_code) for frame in frames)
        _by_stack[key] = path
        return path


def path_through(caller: Path, code: CodeType) -> Path:
    """Extend a path by a library's function that has already returned."""
    key = hash((caller.number, id(code)))
    if path := _by_stack.get(key):
        return path
    with record.lock:
        if caller is NOWHERE or _recycling.is_crowded("frame"):
            return caller
        path = _by_stack[key] = _extend(caller, code, None)
        path.site, _codes[id(code)] = caller.site, code
        return path


def _extend(caller: Path | None, code: CodeType, frame: FrameType | None) -> Path:
    outer = caller.number if caller else -1
    line = (frame.f_lineno or 0) if frame else code.co_firstlineno
    function = getattr(code, "co_qualname", code.co_name)
    key = outer, code.co_filename, line, function
    path = _paths.get(key)
    if path is None:
        path = Path(next(_numbers), caller)
        fields = {"caller": outer, "file": code.co_filename, "line": line, "function": function}
        fields.update(
            first=code.co_firstlineno, user=bool(frame and is_users(frame)), folder=FOLDER
        )
        record.define("frame", path.number, fields)
        _paths[key] = path
    return path


def note_starter(thread: Any, frame: FrameType | None) -> None:
    """Remember where a thread is started, for as long as it exists."""
    path, key, forget = path_of(frame), id(thread), _starters.pop
    if path is not NOWHERE and path.depth < _DEEPEST:  # Each thread may start the next.
        _starters[key] = ref(thread, lambda _: forget(key, None)), path


def _forget_stacks() -> None:
    _by_stack.clear()
    _codes.clear()


def _drop_unused_paths() -> None:
    """Go from callees to callers, as each holds its caller."""
    for number, key in sorted([(path.number, key) for key, path in _paths.items()], reverse=True):
        if _recycling.drop_if_unused(_paths, key):
            record.release("frame", number)


_recycling.caches.append(_forget_stacks)
_recycling.sweeps.append(_drop_unused_paths)
os.register_at_fork(after_in_child=_origin.__init__)  # type: ignore[misc]
