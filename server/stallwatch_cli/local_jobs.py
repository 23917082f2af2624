"""Where the embedded servers of the user's running jobs are."""

import contextlib
import json
import os
from pathlib import Path

from stallwatch_agent.process import procfs
from stallwatch_cli.errors import UserError
from stallwatch_server.document.headlines import Json
from stallwatch_server.document.saved import folder, write, write_atomically
from stallwatch_server.text.words import printable


def save_as(path: Path, text: str) -> None:
    """For ``--save``."""
    try:
        write_atomically(path, text + "\n")
    except OSError as error:
        raise UserError(f"cannot write {printable(str(path))}: {error.strerror}") from None


def _read(path: Path) -> Json | None:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return value if isinstance(value, dict) else None


def publish_server(job_id: str, info: Json) -> None:
    """Say where a job's server is: ``url``, ``read_token``, ``report_token``, ``pid``, ``host``."""
    write(f"{job_id}.server", json.dumps(info))


def read_server(job_id: str) -> Json | None:
    """What was published, unless that process ran on this host and is gone."""
    info = _read(folder() / f"{job_id}.server")
    if info and info.get("host") == os.uname().nodename:
        process = procfs.stat(info.get("pid", 0))
        return info if process and process.state != "Z" else None
    return info


def withdraw_server(job_id: str) -> None:
    for suffix in ("server", "lead"):
        with contextlib.suppress(OSError):
            (folder() / f"{job_id}.{suffix}").unlink()
