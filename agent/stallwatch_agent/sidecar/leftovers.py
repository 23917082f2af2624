"""Recognises the files of a job that was killed with its sidecar, and had no time to clear up."""

import contextlib
import os
import stat

from stallwatch_agent.sidecar.command import Command
from stallwatch_agent.sidecar.watched import Watched

_WATCHED = stat.S_ISVTX
"""This bit means nothing else on a file, and setting it needs no room."""


def mark_as_watched(path: str) -> bool:
    """Say whether an earlier sidecar had marked it already."""
    with contextlib.suppress(OSError):
        mode = os.stat(path).st_mode
        if mode & _WATCHED:
            return True
        os.chmod(path, stat.S_IMODE(mode) | _WATCHED)
    return False


def are_all_gone(inherited: list[Watched]) -> bool:
    """If one is left, this sidecar only replaces another, and the ended ones are evidence."""
    runners = [each.runner for each in inherited if isinstance(each, Command)]
    return all(handle.state() == "X" for handle in [*runners, *(w.handle for w in inherited)])
