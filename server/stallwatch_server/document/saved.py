"""Keeps the documents of a user's jobs with an embedded server, for ``status`` and ``why``."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

_KEPT = 50
_COUNTERS_KEPT_S = 90 * 86400


def folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "stallwatch", "jobs")


def write_atomically(path: Path | str, text: str) -> None:
    """Replace a file in one step, with one of mode 0600. Raises ``OSError``."""
    if os.path.exists(path) and not os.path.isfile(path):
        # /dev/stdout or a pipe must be written to, never replaced.
        Path(path).write_text(text, encoding="utf-8")
        return
    target = Path(os.path.realpath(path))
    descriptor, draft = tempfile.mkstemp(dir=target.parent, prefix=".stallwatch-")
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
        os.replace(draft, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def write(name: str, text: str) -> None:
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(folder() / name, text)


def _dated(pattern: str) -> list[tuple[float, Path]]:
    dated = []
    for path in folder().glob(pattern):
        with contextlib.suppress(OSError):
            dated.append((path.stat().st_mtime, path))
    return sorted(dated, reverse=True)


def document_paths() -> list[Path]:
    """The saved documents, newest first."""
    return [path for _, path in _dated("*.json")]


def save_document(job_id: str, text: str) -> None:
    """Keep a job's latest document, and drop the oldest jobs. Raises ``OSError``."""
    is_new = not (folder() / f"{job_id}.json").exists()
    write(f"{job_id}.json", text)
    if is_new:
        for path in document_paths()[_KEPT:]:
            path.unlink(missing_ok=True)
        for changed_at, path in _dated("*"):
            if path.suffix != ".json" and time.time() - changed_at > _COUNTERS_KEPT_S:
                path.unlink(missing_ok=True)
