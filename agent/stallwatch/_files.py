"""Which source files are the user's own."""

from __future__ import annotations

import os
import re

_PROBE = os.path.dirname(os.path.abspath(__file__)) + os.sep
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python\d+\.\d+t?/|/torchinductor_")


def is_user_file(filename: str) -> bool:
    """Judged by the path alone, so that it also serves for another interpreter's stacks."""
    if filename.startswith("<"):
        return filename in ("<string>", "<stdin>") or filename.startswith("<ipython-input")
    return not (
        filename.startswith(_PROBE)
        or _LIBRARY.search(filename)
        or os.path.basename(filename).startswith("__autograph_generated_")
    )


def place(filename: str, line: int, folder: str) -> str:
    """``train.py:58``, relative to the job's working folder where the file is inside it."""
    prefix = folder.rstrip("/") + "/"
    if filename.startswith(prefix):
        filename = filename[len(prefix) :]
    return f"{os.path.normpath(filename)}:{line}"
