"""Describes a loop over batches, as only the rank can. The sidecar adds what its source says."""

from __future__ import annotations

import sys
from itertools import islice
from zlib import crc32

from stallwatch._files import is_user_file
from stallwatch._sites import user_frame
from stallwatch._types import Any, FrameType, Iterator
from stallwatch._waits import is_helper_thread

# These hand on every batch, one at a time.
_TRANSPARENT = ("stallwatch", "tqdm", "rich", "tensorflow")
_GENERATOR_FLAGS = 0x20 | 0x200
_MOST_SETTINGS = 256
_MOST_FILES = 256
ITERTOOLS = "itertools"
"""Stands for the value of a name that is one of that module's classes."""


def digest(text: str) -> str:
    """Return a checksum in place of a setting, which may be a secret and is only compared."""
    return text and f"{crc32(text[:4096].encode('utf-8', 'replace')):08x}"


def describe_loop(frame: FrameType | None, is_frameworks: bool) -> dict[str, Any]:
    """Describe the loop whose iterator ``frame`` asks for, as a ``records.entries.LoopFact``."""
    own = user_frame(frame)
    runner = "framework" if is_frameworks else "user" if _is_users(frame, own) else "other"
    files: dict[str, dict[str, Any]] = {}
    uses_horovod = "horovod" in sys.modules
    while own is not None and (uses_horovod or not files):
        if own.f_code.co_filename not in files:
            files[own.f_code.co_filename] = dict(islice(_settings(own.f_globals), _MOST_SETTINGS))
        own = user_frame(own.f_back)
    for filename in islice(_user_modules(), _MOST_FILES) if uses_horovod else ():
        files.setdefault(filename, {})
    return {"runner": runner, "files": files, "uses_horovod": uses_horovod}


def _is_users(frame: FrameType | None, own: FrameType | None) -> bool:
    while frame is not None and frame is not own:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _TRANSPARENT:
            return False
        frame = frame.f_back
    # A generator or a thread that reads ahead only serves the real loop, which is elsewhere.
    return not (own is None or own.f_code.co_flags & _GENERATOR_FLAGS or is_helper_thread())


def _settings(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield a module's plain globals. Reading a frame's locals would keep their values alive."""
    for name, value in list(values.items()):
        kind = type(value)
        if type(name) is not str or name.startswith("__"):
            continue
        if value is None or kind is bool or (kind in (int, float) and abs(value) < 2**63):
            yield prefix + name, value
        elif kind is str:
            yield prefix + name, digest(value)
        elif kind is type and value.__module__ == "itertools":
            yield prefix + name, ITERTOOLS
        elif not prefix and kind.__module__ == "argparse" and kind.__name__ == "Namespace":
            yield from _settings(vars(value), f"{name}.")


def _user_modules() -> Iterator[str]:
    for module in list(sys.modules.values()):
        filename = vars(module).get("__file__") if type(module) is type(sys) else None
        if isinstance(filename, str) and filename.endswith(".py") and is_user_file(filename):
            yield filename
