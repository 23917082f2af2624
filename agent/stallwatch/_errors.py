"""Describes an exception by where it was raised, which may have been in another process."""

from __future__ import annotations

import os
import re
import time

from stallwatch._files import is_user_file, place
from stallwatch._secrets import redact

_HEADING = "Traceback (most recent call last):\n"
_FRAME = re.compile(r'^  File "(.+)", line (\d+), in ', re.MULTILINE)
_ERROR = re.compile(r"^([^\W\d][\w.<>]*)(?:: |$)", re.MULTILINE)
_WORKER = re.compile(r"Caught \w+ in (DataLoader worker|pin memory thread)(?: process( \d+))?")
_LONGEST_TEXT = 65536


def _text_of(error: BaseException | None) -> str:
    try:
        return "" if error is None else str(error)
    except Exception:
        return ""


def _frames(error: BaseException) -> list[tuple[str, int]]:
    frames, traceback = [], error.__traceback__
    while traceback is not None:
        frames.append((traceback.tb_frame.f_code.co_filename, traceback.tb_lineno))
        traceback = traceback.tb_next
    return frames


def describe(error: BaseException, origin: str | None = None) -> dict[str, object]:
    """Describe an error as a ``records.entries.FailureFact``.

    PyTorch quotes a worker's traceback in the message, and process pools do so in the cause.
    """
    kind, message, frames = type(error).__name__, _text_of(error), _frames(error)
    quoting = message if _HEADING in message else _text_of(error.__cause__)
    quoted = quoting[-_LONGEST_TEXT:].rpartition(_HEADING)[2] if _HEADING in quoting else ""
    if last := _ERROR.search(quoted):
        worker = _WORKER.search(quoting)
        if worker or quoting is not message:
            frames += [(name, int(line)) for name, line in _FRAME.findall(quoted[: last.start()])]
            origin = "".join(worker.groups("")) if worker else "a worker process"
        if worker and quoting is message:
            kind, message = last[1].rpartition(".")[2], quoted[last.end() :].strip()
    elif (cause := error.__cause__) is not None:  # As when a helper thread hands its error over.
        message += f" (from {type(cause).__name__}: {_text_of(cause)}".rstrip(": ") + ")"
        frames += _frames(cause)
    own = [frame for frame in frames if is_user_file(frame[0])]
    return {
        "type": kind[:80],
        "message": redact(message)[:400],
        "where": place(*own[-1], os.getcwd())[-200:] if own else None,
        "origin": origin and origin[:80],
        "at_ns": time.monotonic_ns(),
    }
