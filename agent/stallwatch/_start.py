"""Starts the probe in a process of a watched job."""

import os

from stallwatch import _ending, _imports, _launch, _node
from stallwatch._guard import Hook, message_of
from stallwatch._log import log
from stallwatch._record import record

_FORK = Hook("forking")


def _in_forked_child() -> None:
    record.become_private()
    _FORK.attempt(_node.admit_sidecar)


def start() -> bool:
    """Start the probe, and say whether this process is now watched."""
    environment = dict(os.environ)
    if _launch.is_in_another_slurm_job(environment):
        log("not watched: it belongs to another SLURM job")
        return False
    job_id = environment.get("STALLWATCH_JOB_ID") or _launch.shared_job_id(environment)
    is_under_prolog = "SLURM_JOB_ID" in environment and "STALLWATCH_PYTHON" in environment
    if job_id is None and not is_under_prolog:
        log("not watched: no job is named, and no launcher started it")
        return False
    _node.remember({**environment, "STALLWATCH_JOB_ID": job_id or ""})
    os.register_at_fork(after_in_child=_in_forked_child)
    try:
        # Where nobody named the job, as under a prolog, only one that joins a group is watched.
        if "STALLWATCH_JOB_ID" in environment:
            _node.publish()
        _node.admit_sidecar()
        _ending.watch_ending()
        _imports.watch_imports()
    except Exception as error:
        log(f"not watched: {type(error).__name__}: {message_of(error)}", "ERROR", error)
        return False
    return True
