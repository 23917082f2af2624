"""Puts a SLURM job back into the queue, and counts how often stallwatch has done that.

SLURM's own count includes preemptions, which must not use up ``--max-restarts``.
"""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from stallwatch import _launch
from stallwatch_agent.wire.log_file import swallowing
from stallwatch_cli.messages import tell
from stallwatch_server.document import saved

Environment = Mapping[str, str]


def _counter(environment: Environment) -> Path:
    name = f"{environment.get('SLURM_CLUSTER_NAME', '')}-{environment['SLURM_JOB_ID']}"
    return saved.folder() / f"{name.replace('/', '_')}.requeues"


def _store(environment: Environment, count: int) -> None:
    with swallowing(OSError, "cannot keep the count of requeues"):
        saved.write(_counter(environment).name, str(count))


def requeues_so_far(environment: Environment) -> int:
    """Read the count. Where none was kept, as without a shared home, every restart counts."""
    restarts = _launch.number(environment, "SLURM_RESTART_COUNT") or 0
    try:
        count = min(int(_counter(environment).read_text()), restarts)
    except (OSError, ValueError):
        count = restarts
    _store(environment, count)
    return count


def requeue(environment: Environment) -> None:
    _store(environment, (_launch.number(environment, "STALLWATCH_REQUEUES") or 0) + 1)
    # One task of an array has the array's own id, which would name all of its tasks.
    task = [environment.get(f"SLURM_ARRAY_{part}_ID", "") for part in ("JOB", "TASK")]
    job = "_".join(task) if all(task) else environment["SLURM_JOB_ID"]
    tell(f"requeueing job {job}")
    try:
        subprocess.run(["scontrol", "requeue", job], capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        said = os.fsdecode(getattr(error, "stderr", None) or b"").strip()
        tell(f"scontrol failed, so the job is only ended: {said or error}")
