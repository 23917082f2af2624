"""Asks SLURM whether it is the one that ends the job's ranks.

Its signal may reach a rank before the sidecar, and without cgroups misses the sidecar altogether.
"""

import logging
import subprocess
import time
from collections.abc import Sequence

from stallwatch_agent.sidecar.watched import Watched

_log = logging.getLogger(__name__)
_TIMEOUT_S = 1.5
_SIGNALLED_BEFORE_NS = 2 * 10**9
_ENDED_FROM_OUTSIDE = (
    *("COMPLETING", "CANCELLED", "TIMEOUT", "DEADLINE", "PREEMPTED"),
    *("PENDING", "REQUEUED", "REQUEUE_HOLD"),
)


class Scheduler:
    def __init__(self, job_id: str | None) -> None:
        self.cancelled_ns: int | None = None
        self._job_to_ask_about = job_id

    def explain_exits(self, ranks: Sequence[Watched]) -> None:
        """Ask SLURM when a rank has gone for no reason; once at most, to spare the controller."""
        if self._job_to_ask_about and any(map(_is_unexplained, ranks)):
            job_id, self._job_to_ask_about = self._job_to_ask_about, None
            asked_ns = time.monotonic_ns()
            if _is_being_ended(job_id):
                _log.info("SLURM is ending job %s, so its ranks have not failed", job_id)
                self.cancelled_ns = asked_ns - _SIGNALLED_BEFORE_NS


def _is_unexplained(rank: Watched) -> bool:
    facts = rank.facts
    has_own_reason = facts.failure is not None and not facts.failure.in_collective
    is_gone = bool(facts.framework) and rank.has_ended()
    return is_gone and facts.asked_status != 0 and not has_own_reason


def _is_being_ended(job_id: str) -> bool:
    command = ["squeue", "--noheader", "--states=all", "--format=%A %T %r", f"--jobs={job_id}"]
    try:
        answer = subprocess.run(command, capture_output=True, timeout=_TIMEOUT_S).stdout
    except (OSError, subprocess.TimeoutExpired):
        _log.warning("cannot ask squeue", exc_info=True)
        return False
    # The id of an array also lists its other tasks.
    rows = (line.split() for line in answer.decode(errors="replace").splitlines())
    return any(
        row[0] == job_id and row[1] in _ENDED_FROM_OUTSIDE and row[2] != "NonZeroExitCode"
        for row in rows
        if len(row) > 2
    )
