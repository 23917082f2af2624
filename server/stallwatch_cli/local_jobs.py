"""The user's jobs that ran without a central server, kept as files for ``status`` and ``why``."""

import contextlib
import json
import os
import tempfile
from pathlib import Path

from stallwatch_cli.errors import UserError
from stallwatch_server.headlines import Json, printable

_KEPT = 50


def folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "stallwatch", "jobs")


def write_atomically(path: Path | str, text: str) -> None:
    """Readers see the old text or the new, in a file of mode 0600. Raises ``OSError``."""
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


def save_as(path: Path, text: str) -> None:
    """For ``--save``."""
    try:
        write_atomically(path, text + "\n")
    except OSError as error:
        raise UserError(f"cannot write {printable(str(path))}: {error.strerror}") from None


def _write(name: str, value: Json) -> None:
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(folder() / name, json.dumps(value))


def _read(path: Path) -> Json | None:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return value if isinstance(value, dict) else None


def document_paths() -> list[Path]:
    """Newest first."""
    dated = []
    for path in folder().glob("*.json"):
        with contextlib.suppress(OSError):
            dated.append((path.stat().st_mtime_ns, path))
    return [path for _, path in sorted(dated, reverse=True)]


def save_document(document: Json) -> None:
    """Keep a job's latest document, and drop the oldest jobs. Raises ``OSError``."""
    name = f"{document['job']['id']}.json"
    is_new = not (folder() / name).exists()
    _write(name, document)
    if is_new:
        for path in document_paths()[_KEPT:]:
            path.unlink(missing_ok=True)
            if read_server(path.stem) is None:
                withdraw_server(path.stem)


def publish_server(job_id: str, info: Json) -> None:
    """Say where a job's server is: ``url``, ``read_token``, ``report_token``, ``pid``, ``host``."""
    _write(f"{job_id}.server", info)


def read_server(job_id: str) -> Json | None:
    """What was published, unless that process ran on this host and is gone."""
    info = _read(folder() / f"{job_id}.server")
    if info and info.get("host") == os.uname().nodename:
        return info if os.path.exists(f"/proc/{info.get('pid')}") else None
    return info


def withdraw_server(job_id: str) -> None:
    for suffix in ("server", "lead"):
        with contextlib.suppress(OSError):
            (folder() / f"{job_id}.{suffix}").unlink()
