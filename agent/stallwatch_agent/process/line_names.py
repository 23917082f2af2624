"""Names a line of source in the same way wherever it is shown."""

import re

from stallwatch._files import is_user_file, place
from stallwatch_agent.wire.base import MAX_TEXT, clip

_PACKAGE_ROOT = re.compile(r".*/(?:(?:site|dist)-packages|lib(?:64)?/python\d+\.\d+t?)/")


def name_line(filename: str, line: int, folder: str) -> str:
    """``train.py:58``. A library's file is named from its package on."""
    if is_user_file(filename):
        return clip(place(filename, line, folder), MAX_TEXT)
    return clip(f"{_PACKAGE_ROOT.sub('', filename)}:{line}", MAX_TEXT)
