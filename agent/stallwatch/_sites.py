"""Finds call sites: the nearest lines of the user's own code.

A rank stores only their positions. The sidecar reads the source for the loops around them.
"""

from __future__ import annotations

import itertools
import os
import sys

from stallwatch import _recycling, _threads
from stallwatch._files import is_user_file, place
from stallwatch._record import record
from stallwatch._types import TYPE_CHECKING, Any, FrameType

if TYPE_CHECKING:
    Position = tuple[str, int]

_DECIDING_USER_FRAMES = 5
"""A line is a different site for each of its callers, this far out."""
_FRAMES_STORED = 32
_MOST_DECIDING = 24
_MOST_NODES = 32768


class Site:
    __slots__ = ("__weakref__", "loops", "number", "where")

    def __init__(self, number: int, where: str) -> None:
        self.number = number
        self.where = where
        self.loops: dict[bool, dict[str, Any]] = {}
        """What is known of the loop over batches that starts here, and of a framework's."""


class _Node:
    """One frame's instruction, in a tree that leads from a call outwards through its callers."""

    __slots__ = ("callers", "code", "is_last", "site")

    def __init__(self, code: object, is_last: bool) -> None:
        self.code = code  # Held, so that its id is never another's.
        self.is_last = is_last
        self.callers: dict[tuple[int, int], _Node] = {}
        self.site: Site | None = None


backward_callers: list[FrameType] = []
"""Frames whose call a framework carries out on its own threads, as PyTorch does ``backward``."""

_user_files: dict[str, bool] = {}
_root = _Node(None, False)
_node_count = 0
_sites: dict[tuple[Position, ...], Site] = {}
_numbers = itertools.count()
_folder = os.getcwd() if os.path.exists("/proc/self/cwd") else "/"


def user_frame(frame: FrameType | None) -> FrameType | None:
    """Return ``frame``, or the nearest of its callers, that runs the user's own code."""
    while frame is not None:
        filename = frame.f_code.co_filename
        try:
            if _user_files[filename]:
                return frame
        except KeyError:
            _user_files[filename] = is_user_file(filename)
            continue
        frame = frame.f_back
    return None


def _fallback_frame(start: FrameType | None) -> FrameType | None:
    """Pick the best frame for a stack that holds none of the user's code."""
    if _threads.side_thread() is None:
        for caller in backward_callers[-1:]:
            start = caller
    frame = user_frame(start)
    if frame is None and start is not None:
        # The job is an installed package, so that is the user's code.
        spec = getattr(sys.modules.get("__main__"), "__spec__", None)
        frame, outermost = start, start
        while frame is not None:
            package = str(frame.f_globals.get("__name__", "")).partition(".")[0]
            if spec is not None and package == spec.name.partition(".")[0]:
                return frame
            if package == "__main__":
                return outermost if spec is None else frame
            if not package.startswith("stallwatch"):
                outermost = frame
            frame = frame.f_back
    return frame


def site_of(start: FrameType | None) -> Site:
    frame = nearest = user_frame(start) or _fallback_frame(start)
    node, depth = _root, 0
    while frame is not None:
        code = frame.f_code
        depth += 1
        node = node.callers.get((id(code), frame.f_lasti)) or _grow(node, frame, depth)
        if node.is_last:
            break
        frame = user_frame(frame.f_back)
    site = node.site
    if site is None:
        site = node.site = _intern(nearest, depth)
    return site


def deciding_frames(start: FrameType | None) -> list[FrameType]:
    """List the frames, from ``start`` outwards, whose positions decide a site seen before.

    Empty where they do not, or are too many to be worth remembering.
    """
    frames: list[FrameType] = []
    frame, node = start, _root
    while frame is not None and len(frames) < _MOST_DECIDING:
        frames.append(frame)
        if user_frame(frame) is frame:
            caller = node.callers.get((id(frame.f_code), frame.f_lasti))
            if caller is None or caller.is_last:
                return frames if caller else []
            node = caller
        elif frame.f_back is None and node is not _root:
            return frames  # It is where a thread starts.
        frame = frame.f_back
    return []


def _grow(node: _Node, frame: FrameType, depth: int) -> _Node:
    global _node_count
    _node_count += 1
    if _node_count > _MOST_NODES:  # Code that is loaded again and again has the same sites.
        _forget_nodes()
    code = frame.f_code
    caller = _Node(code, is_last=depth == _DECIDING_USER_FRAMES or code.co_name == "<module>")
    return node.callers.setdefault((id(code), frame.f_lasti), caller)


def _intern(nearest: FrameType | None, depth: int) -> Site:
    positions: list[Position] = []
    frame = nearest
    while frame is not None and len(positions) < _FRAMES_STORED:
        positions.append((frame.f_code.co_filename, frame.f_lineno or 0))
        frame = user_frame(frame.f_back)
    key = tuple(positions[:depth])
    with record.lock:
        site = _sites.get(key)
        if site is None:
            _recycling.make_room()
            site = Site(next(_numbers), place(*key[0], _folder) if key else "")
            function = nearest.f_code.co_name if nearest else ""
            fields = {"folder": _folder, "function": function, "frames": positions, "depth": depth}
            record.define("site", site.number, fields)
            _sites[key] = site
        return site


def _forget_nodes() -> None:
    global _root, _node_count
    _root, _node_count = _Node(None, False), 0
    _user_files.clear()


def _drop_unused_sites() -> None:
    for key in list(_sites):
        number = _sites[key].number
        if _recycling.drop_if_unused(_sites, key):
            record.release("site", number)


_recycling.caches.append(_forget_nodes)
_recycling.sweeps.append(_drop_unused_sites)
