"""Takes secrets off this process's command line, which every user of the host can read."""

import contextlib
import os
import sys

_SECRET_FLAGS = ("--webhook", "--webhook-secret", "--token", "--database")
_ARGUMENTS_START = 45
"""Among the fields of ``/proc/PID/stat`` that follow the name."""


def hide_secrets() -> None:
    """Python has its own copy of the arguments, so nothing else changes."""
    words = [os.fsencode(word) for word in sys.orig_argv]
    shown, follows_flag = [], False
    for position, word in enumerate(words):
        if word == b"--":  # The rest is the job's own command.
            shown += words[position:]
            break
        flag, equals, value = word.partition(b"=")
        is_flag = os.fsdecode(flag) in _SECRET_FLAGS
        if follows_flag:
            word = b"*" * len(word)
        elif is_flag:
            word = flag + equals + b"*" * len(value)
        shown.append(word)
        follows_flag = is_flag and not equals
    if shown != words:
        with contextlib.suppress(OSError):
            _overwrite(b"\0".join(words), b"\0".join(shown))


def _overwrite(expected: bytes, shown: bytes) -> None:
    with open("/proc/self/stat", "rb") as stat:
        start = int(stat.read().rpartition(b")")[2].split()[_ARGUMENTS_START])
    with open("/proc/self/mem", "r+b", buffering=0) as memory:
        if os.pread(memory.fileno(), len(expected), start) == expected:
            os.pwrite(memory.fileno(), shown, start)
