"""Records what each thread last printed, and the answers to its HTTP requests.

The sidecar tells from them whether a rank that makes no steps gets anywhere. The text never
leaves the node.
"""

from __future__ import annotations

import sys
from _io import TextIOWrapper
from _thread import get_native_id

from stallwatch._guard import Hook
from stallwatch._layout import ANSWERED, ENTRY, OUTPUT, OUTPUT_BYTES, OUTPUT_LENGTH, PRINTED, WORD
from stallwatch._record import record
from stallwatch._replacing import hide_probe_frames, make_replacement
from stallwatch._types import Any, Function

HOOK = Hook("output")
_KEPT_OF_EACH_END = 120


def _append(kind: str, text: str) -> None:
    """Add an entry to the ring. Two threads at once may spoil an entry, and nothing else."""
    if len(text) > 2 * _KEPT_OF_EACH_END:
        text = text[:_KEPT_OF_EACH_END] + text[-_KEPT_OF_EACH_END:]
    entry = f"{ENTRY}{get_native_id()}{kind}{text}".encode("utf-8", "replace")
    length = record.words[OUTPUT_LENGTH]
    room = OUTPUT_BYTES - length % OUTPUT_BYTES
    record.write(OUTPUT * WORD + OUTPUT_BYTES - room, entry[:room])
    if len(entry) > room:
        record.write(OUTPUT * WORD, entry[room:])
    record.words[OUTPUT_LENGTH] = length + len(entry)


def answered(status: object) -> None:
    if type(status) is int:
        _append(ANSWERED, str(status))


def _noting(real: Function) -> Function:
    hook = HOOK  # A finalizer may print after this module's names are gone.

    def write(*args: Any, **kwargs: Any) -> Any:
        try:
            written = real(*args, **kwargs)
        except BaseException as error:
            hide_probe_frames(error)
            raise
        try:
            if hook.on and type(args[0]) is str and not is_finalizing():
                _append(PRINTED, args[0])
        except RecursionError:
            pass  # A job may well print at its limit, and that must not switch anything off.
        except Exception as error:
            hook.fail(error)
        return written

    is_finalizing = sys.is_finalizing
    return write


def watch_streams() -> None:
    """Wrap ``write`` of stdout and stderr, which stay the same objects."""
    for stream in (sys.__stdout__, sys.__stderr__):
        if type(stream) is TextIOWrapper and "write" not in vars(stream):
            vars(stream)["write"] = make_replacement(stream.write, _noting, stream)
