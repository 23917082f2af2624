"""Puts a SLURM job back into the queue, and counts how often stallwatch has done that.

SLURM's own count includes preemptions, which must not use up ``--max-restarts``.
"""

import contextlib
import subprocess
from collections.abc import Mapping
from pathlib import Path

from stallwatch import _launch
from stallwatch_server.document import saved

Environment = Mapping[str, str]


def _counter(environment: Environment) -> Path:
    name = f"{environment.get('SLURM_CLUSTER_NAME', '')}-{environment['SLURM_JOB_ID']}"
    return saved.folder() / f"{name.replace('/', '_')}.requeues"


def _store(environment: Environment, count: int) -> None:
    with contextlib.suppress(OSError):
        saved.write(_counter(environment).name, str(count))


def requeues_so_far(environment: Environment) -> int:
    """Where nothing was kept, as on nodes without a shared home folder, every restart counts."""
    restarts = _launch.number(environment, "SLURM_RESTART_COUNT") or 0
    try:
        count = min(int(_counter(environment).read_text()), restarts)
    except (OSError, ValueError):
        count = restarts
    _store(environment, count)
    return count


def job_to_requeue(environment: Environment) -> str:
    """One task of an array has the array's own id, which would name all of its tasks."""
    if "SLURM_ARRAY_JOB_ID" in environment and "SLURM_ARRAY_TASK_ID" in environment:
        return f"{environment['SLURM_ARRAY_JOB_ID']}_{environment['SLURM_ARRAY_TASK_ID']}"
    return environment["SLURM_JOB_ID"]


def requeue(environment: Environment) -> str:
    """Returns what went wrong, if anything."""
    _store(environment, (_launch.number(environment, "STALLWATCH_REQUEUES") or 0) + 1)
    command = ["scontrol", "requeue", job_to_requeue(environment)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return done.stderr.strip() if done.returncode else ""
