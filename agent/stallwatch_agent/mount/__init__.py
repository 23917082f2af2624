"""Furnishes the folder that a container mounts: the probe goes in, and records come out."""

import glob
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import stallwatch
from stallwatch import _node

PLACEHOLDER = "{stallwatch}"
"""Stands for that folder in the command of ``run``."""

_WITHOUT_PROBE = Path(__file__).resolve().parent


def furnish(folder: Path, environment: Mapping[str, str]) -> None:
    """Put in the probe, the ``watch`` script, and the job's settings where they name a job."""
    source = Path(stallwatch.__file__).resolve().parent
    for path in source.rglob("*.py"):
        _write(folder / "stallwatch" / path.relative_to(source), path.read_bytes())
    _write(folder / "watch", (_WITHOUT_PROBE / "watch").read_bytes())
    if environment.get("STALLWATCH_JOB_ID"):
        names = [name for name in _node.JOB_SETTINGS if name in environment]
        lines = (f"export {name}={shlex.quote(environment[name])}\n" for name in names)
        _write(folder / "job.env", os.fsencode("".join(lines)))


def _write(path: Path, content: bytes) -> None:
    """Write atomically: a rank that starts meanwhile must not read half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_bytes(content)
    draft.replace(path)


def is_asked_for(command: Sequence[str]) -> bool:
    return any(PLACEHOLDER in word for word in command)


def fill_in(command: Sequence[str], folder: Path = _WITHOUT_PROBE) -> list[str]:
    """Put the folder into the command. An unwatched job still needs one with a ``watch``."""
    return [word.replace(PLACEHOLDER, str(folder)) for word in command]


def beside(channel_path: str) -> Path:
    """The folder of the ``run`` that has that channel."""
    return Path(f"{channel_path}.mount")


def files_written_in(folder: Path) -> list[str]:
    return glob.glob(f"{glob.escape(str(folder))}/stallwatch-*/*")
