"""Call sites: the nearest line of the user's own code, and the loops around it."""

from __future__ import annotations

import os
import sys

from stallwatch import _source, _threads
from stallwatch._files import is_user_file, place
from stallwatch._record import record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType

    Key = tuple[int, int]

_MOST_CALLERS = 4
_LONGEST_PATH = 64
_MOST_DECIDING = 16


class Site:
    __slots__ = ("callers", "code", "number", "where")

    def __init__(self, code: CodeType | None, where: str) -> None:
        self.code = code  # Held, so that its id is never another's.
        self.where = where
        self.number = -1
        self.callers: dict[Key, Site] | None = None
        """For a line in a helper function, which is a different site for each of its callers."""


_user_files: dict[str, bool] = {}
_sites: dict[Key, Site] = {}
_nowhere = Site(None, "")
_count = 0
_folder = os.getcwd() if os.path.exists("/proc/self/cwd") else "/"


def user_frame(frame: FrameType | None) -> FrameType | None:
    """``frame``, or the nearest of its callers, that runs the user's own code."""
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


def where(frame: FrameType) -> str:
    return place(frame.f_code.co_filename, frame.f_lineno or 0, _folder)


def _stand_in(start: FrameType | None) -> FrameType | None:
    """The best frame for a stack that holds none of the user's code."""
    # A framework's own thread, such as autograd's, acts for the main thread.
    frame = user_frame(sys._current_frames().get(_threads.main_ident()))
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
    frame = nearest = user_frame(start) or _stand_in(start)
    site, table, depth = _nowhere, _sites, 0
    while frame is not None:
        code = frame.f_code
        key = (id(code), frame.f_lasti)
        site = table.get(key) or table.setdefault(key, _new_site(frame, nearest or frame, depth))
        if site.callers is None:
            break
        frame, table, depth = user_frame(frame.f_back), site.callers, depth + 1
    if site.number < 0:
        _define(site, nearest)
    return site


def deciding_frames(start: FrameType | None) -> list[FrameType]:
    """The frames from ``start`` outwards whose positions decide a site that has been seen.

    Empty where they do not, or are too many to be worth remembering.
    """
    frames: list[FrameType] = []
    frame, table = start, _sites
    while frame is not None and len(frames) < _MOST_DECIDING:
        frames.append(frame)
        if user_frame(frame) is frame:
            site = table.get((id(frame.f_code), frame.f_lasti))
            if site is None:
                return []
            if site.callers is None:
                return frames
            table = site.callers
        frame = frame.f_back
    return []


def _constructs(frame: FrameType) -> list[tuple[str, int]]:
    return _source.constructs(frame.f_code.co_filename, frame.f_lineno or 0)


def _new_site(frame: FrameType, nearest: FrameType, depth: int) -> Site:
    site = Site(frame.f_code, where(nearest))
    in_loop = any(kind == "for" for kind, _ in _constructs(frame))
    if not in_loop and frame.f_code.co_name != "<module>" and depth < _MOST_CALLERS:
        site.callers = {}
    return site


def _define(site: Site, nearest: FrameType | None) -> None:
    global _count
    path: list[str] = []
    frame = nearest
    while frame is not None and len(path) < _LONGEST_PATH:
        filename = frame.f_code.co_filename
        steps = [f"{kind} {place(filename, line, _folder)}" for kind, line in _constructs(frame)]
        if frame is not nearest:
            steps.append(f"call {where(frame)}")
        path[:0] = steps
        frame = user_frame(frame.f_back)
    function = nearest.f_code.co_name if nearest else ""
    with record.lock:
        if site.number < 0:
            record.define(
                "site",
                number=_count,
                where=site.where,
                function=function,
                path=path[-_LONGEST_PATH:],
            )
            site.number = _count
            _count += 1
