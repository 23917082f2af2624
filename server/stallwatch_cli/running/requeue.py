"""Puts a SLURM job back into the queue, and counts how often stallwatch has done that.

SLURM's own count includes preemptions, which must not use up ``--max-restarts``.
"""

import contextlib
from collections.abc import Collection, Mapping
from pathlib import Path

from stallwatch import _launch
from stallwatch_agent.wire.log_file import swallowing
from stallwatch_cli import slurm
from stallwatch_cli.messages import tell
from stallwatch_server.document import saved
from stallwatch_server.text.words import name_hosts

Environment = Mapping[str, str]

# SLURM changes only a job that is pending, and by then it has told the job's processes to end.
_REQUEUE = """
trap '' TERM
scontrol requeue "$1" && { [ -z "$2" ] || scontrol update "JobId=$1" "ExcNodeList=$2"; }
"""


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


def earlier_fault(environment: Environment) -> str:
    """Read what ``keep_fault`` was given before the last requeue."""
    with contextlib.suppress(OSError, ValueError):
        if "SLURM_JOB_ID" in environment and _launch.number(environment, "STALLWATCH_REQUEUES"):
            return _counter(environment).with_suffix(".fault").read_text()
    return ""


def keep_fault(environment: Environment, fault: str) -> None:
    with swallowing(OSError, "cannot keep the fault for which the job is requeued"):
        saved.write(_counter(environment).with_suffix(".fault").name, fault)


def _exclusions(job: str, faulty: Collection[str]) -> list[str]:
    """Add the faulty hosts to the job's own exclusions, unless it could then never start."""
    shown = slurm.call("squeue", "--noheader", "--jobs", job, "--format=%N|%x|%n|%D|%P")
    held, excluded, required, size, partition = shown.split("|")
    avoidable = set(slurm.hosts_in(held)).difference(slurm.hosts_in(required))
    if not (blamed := avoidable.intersection(faulty)):
        return []
    hosts = sorted({*blamed, *slurm.hosts_in(excluded)})
    known = slurm.call("sinfo", "--noheader", "--Node", "--partition", partition, "--format=%N")
    if len(set(known.split()).difference(hosts)) < int(size):
        tell(f"{name_hosts(sorted(blamed))} cannot be left out: the partition has too few nodes")
        return []
    return hosts


def requeue(environment: Environment, faulty: Collection[str]) -> None:
    _store(environment, (_launch.number(environment, "STALLWATCH_REQUEUES") or 0) + 1)
    # One task of an array has the array's own id, which would name all of its tasks.
    task = [environment.get(f"SLURM_ARRAY_{part}_ID", "") for part in ("JOB", "TASK")]
    job = "_".join(task) if all(task) else environment["SLURM_JOB_ID"]
    try:
        hosts = _exclusions(job, faulty) if faulty else []
    except (slurm.SlurmError, ValueError) as error:
        tell(f"cannot leave out {name_hosts(list(faulty))}: {error}")
        hosts = []
    tell(f"requeueing job {job}" + (f" without {name_hosts(hosts)}" if hosts else ""))
    try:
        slurm.call("/bin/sh", "-c", _REQUEUE, "sh", job, ",".join(hosts))
    except slurm.SlurmError as error:
        tell(f"scontrol failed, so the job may only be ended: {error}")
