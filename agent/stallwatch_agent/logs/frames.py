"""Frames that a log or a dump gives by their files' full paths."""

from functools import lru_cache

from stallwatch._files import is_user_file
from stallwatch_agent.process.line_names import name_line
from stallwatch_agent.wire.base import clip
from stallwatch_agent.wire.process import Frame

MAX_DEPTH = 256
_NO_FOLDER = "\0"
"""The job's is not known, so the user's files keep their whole paths."""


@lru_cache(maxsize=4096)
def frame_at(path: str, line: int, function: str) -> Frame:
    return Frame(
        where=name_line(path, line, _NO_FOLDER), function=clip(function), user=is_user_file(path)
    )
