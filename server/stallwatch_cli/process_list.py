"""Takes secrets off this process's command line, which every user of the host can read."""

import contextlib
import os
import sys

from stallwatch_agent.options import RunOptions, entries, flag_for

_SECRETS = ["database", *(name for name, each in entries(RunOptions).items() if each.is_secret)]
_ARGUMENTS_START = 45
"""Among the fields of ``/proc/PID/stat`` that follow the name."""


def hide_secrets() -> None:
    """Overwrite them with stars. Python has its own copy of the arguments, which stays."""
    words = [os.fsencode(word) for word in sys.orig_argv]
    shown = list(words)
    for position, word in enumerate(words):
        if word == b"--":  # The rest is the job's own command.
            break
        flag, equals, value = word.partition(b"=")
        if os.fsdecode(flag) in map(flag_for, _SECRETS):
            if equals:
                shown[position] = flag + equals + b"*" * len(value)
            elif position + 1 < len(words):
                shown[position + 1] = b"*" * len(words[position + 1])
    if shown != words:
        with contextlib.suppress(OSError):
            _overwrite(b"\0".join(words), b"\0".join(shown))


def _overwrite(expected: bytes, shown: bytes) -> None:
    with open("/proc/self/stat", "rb") as stat:
        start = int(stat.read().rpartition(b")")[2].split()[_ARGUMENTS_START])
    with open("/proc/self/mem", "r+b", buffering=0) as memory:
        if os.pread(memory.fileno(), len(expected), start) == expected:
            os.pwrite(memory.fileno(), shown, start)
