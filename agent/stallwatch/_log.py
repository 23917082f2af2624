"""Appends the probe's decisions and errors to ``STALLWATCH_LOG_FILE``.

``logging`` belongs to the job, and has locks. The file is opened for each line, since the job
could close a descriptor that was kept and reuse its number.
"""

from __future__ import annotations

import os
import time

_MOST_LINES = 1000
_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY
_path = os.environ.get("STALLWATCH_LOG_FILE")
_written: set[tuple[int, str]] = set()

if _path:
    # The C library's calendar takes a lock, which a forked child can inherit held.
    from _datetime import datetime, timedelta  # type: ignore[import-not-found]

    _EPOCH = datetime(1970, 1, 1) + timedelta(seconds=time.localtime().tm_gmtoff)


def log(message: str, level: str = "INFO", error: BaseException | None = None) -> None:
    """Append a line, with the frames of ``error``, unless this process has written it before."""
    if not _path or (os.getpid(), message) in _written or len(_written) >= _MOST_LINES:
        return
    try:
        _written.add((os.getpid(), message))
        now = (_EPOCH + timedelta(seconds=time.time())).isoformat(" ", "milliseconds")
        line = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in message)
        text = f"{now.replace('.', ',')} {level} probe[{os.getpid()}] {line}\n"
        traceback = error.__traceback__ if error else None
        text += "Traceback (most recent call last):\n" if traceback else ""
        while traceback is not None:
            code = traceback.tb_frame.f_code
            text += f"  File {code.co_filename!r}, line {traceback.tb_lineno}, in {code.co_name}\n"
            traceback = traceback.tb_next
        with open(os.open(_path, _FLAGS, 0o600), "wb", buffering=0) as file:
            file.write(text.encode())
    except Exception:
        pass  # There is nowhere left to say so, and the job must go on.
