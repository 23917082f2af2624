"""Tells this job's processes from those of other jobs that it has started."""

from stallwatch import _launch
from stallwatch_agent.process import procfs
from stallwatch_agent.process.tree import descendants

OWN_JOB = "STALLWATCH_OWN_JOB"
"""Set in a ``run`` that a watched job has started, and that is a job of its own."""


def environment_of(pid: int) -> dict[str, str]:
    entries = procfs.read_mapped(pid, "environ").split("\0")
    return dict(entry.partition("=")[::2] for entry in entries if entry)


def _is_another_job(pid: int) -> bool:
    environment = environment_of(pid)
    return OWN_JOB in environment or _launch.is_in_another_slurm_job(environment)


def holds_another_job(pid: int) -> bool:
    """Whether it, or a process below it, runs one."""
    return any(map(_is_another_job, [pid, *descendants(pid)]))


def own_family(pid: int) -> list[int]:
    """The process and all below it, without other jobs."""
    family = [pid, *descendants(pid)]
    others = {
        each for root in filter(_is_another_job, family) for each in [root, *descendants(root)]
    }
    return [each for each in family if each not in others]
