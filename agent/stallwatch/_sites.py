"""Finds call sites: the nearest lines of the user's own code.

A rank stores only their positions. The sidecar reads the source for the loops around them.
"""

from __future__ import annotations

import itertools
import os
import sys

from stallwatch import _recycling, _threads
from stallwatch._files import is_probe_file, is_user_file, place
from stallwatch._record import record
from stallwatch._types import TYPE_CHECKING, Any, FrameType

if TYPE_CHECKING:
    Position = tuple[str, int]

_DECIDING_USER_FRAMES = 5
"""A line is a different site for each of its callers, this far out."""
_FRAMES_STORED = 32


class Site:
    __slots__ = ("__weakref__", "loops", "number", "where")

    def __init__(self, number: int, where: str) -> None:
        self.number = number
        self.where = where
        self.loops: dict[bool, dict[str, Any]] = {}
        """What is known of the loop over batches that starts here, and of a framework's."""


backward_callers: list[FrameType] = []
"""Frames whose call a framework carries out on its own threads, as PyTorch does ``backward``."""

_user_files: dict[str, bool] = {}
_sites: dict[tuple[Position, ...], Site] = {}
_numbers = itertools.count()
FOLDER = os.getcwd() if os.path.exists("/proc/self/cwd") else "/"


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


def is_users(frame: FrameType) -> bool:
    """Say whether a frame is the user's, also where the job is an installed package."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    package = str(frame.f_globals.get("__name__", "")).partition(".")[0]
    is_main_package = spec is not None and package in ("__main__", spec.name.partition(".")[0])
    nearest = user_frame(frame)
    return nearest is frame or (nearest is None and is_main_package)


def _fallback_frame(start: FrameType | None) -> FrameType | None:
    """Pick the best frame for a stack that holds none of the user's code."""
    if _threads.side_thread() is None:
        for caller in backward_callers[-1:]:
            start = caller
    if found := user_frame(start):
        return found
    frame = outermost = start
    while frame is not None and not is_users(frame):
        if frame.f_globals.get("__name__") == "__main__":
            return outermost
        if not is_probe_file(frame.f_code.co_filename):
            outermost = frame
        frame = frame.f_back
    return frame


def site_of(start: FrameType | None) -> Site:
    frame = nearest = user_frame(start) or _fallback_frame(start)
    positions: list[Position] = []
    depth = 0
    while frame is not None and len(positions) < _FRAMES_STORED:
        positions.append((frame.f_code.co_filename, frame.f_lineno or 0))
        if not depth and frame.f_code.co_name == "<module>":
            depth = len(positions)
        frame = user_frame(frame.f_back)
    key = tuple(positions[: min(depth or len(positions), _DECIDING_USER_FRAMES)])
    with record.lock:
        site = _sites.get(key)
        if site is None:
            _recycling.make_room()
            site = Site(next(_numbers), place(*key[0], FOLDER) if key else "")
            function = nearest.f_code.co_name if nearest else ""
            fields = {"folder": FOLDER, "function": function, "frames": positions}
            record.define("site", site.number, {**fields, "depth": len(key)})
            _sites[key] = site
        return site


def _drop_unused_sites() -> None:
    for key in list(_sites):
        number = _sites[key].number
        if _recycling.drop_if_unused(_sites, key):
            record.release("site", number)


_recycling.caches.append(_user_files.clear)
_recycling.sweeps.append(_drop_unused_sites)
