"""Finds the ranks that have raised, died or left, and which of them was the first."""

import signal
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from stallwatch_agent.wire.report import Failure, RankReport
from stallwatch_server.diagnosis.model import Job, Rank
from stallwatch_server.diagnosis.policy.durations import (
    EXITS_OVERLAP_S,
    NEWS_TRAVELS_S,
    NODES_DIFFER_BY_S,
    QUEUE_LASTS_S,
    QUEUE_LASTS_STEPS,
)

_POLITE = (-signal.SIGHUP, -signal.SIGINT, -signal.SIGTERM)
_CRASHES = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGFPE, -signal.SIGILL)
_LONGEST_MESSAGE = 240

Manner = Literal["raised", "killed", "exited", "asked", "struck"]
"""``asked`` to stop by a person or a scheduler; ``struck`` by the framework, in an operation."""


@dataclass(frozen=True, slots=True)
class RankExit:
    rank: Rank
    manner: Manner
    at: float
    """On the server's clock."""

    @property
    def may_be_cleared_up(self) -> bool:
        """It ended as a launcher ends the rest after another rank's fault."""
        return self.rank.report.status in (None, -signal.SIGKILL, *_POLITE)

    @property
    def looks_cleared_up(self) -> bool:
        """And it has left no error or exit of its own."""
        return self.manner in ("killed", "asked") and self.may_be_cleared_up

    @property
    def was_aborted_on_a_device(self) -> bool:
        """The thread that runs its queue may have done that, wherever its host had got to."""
        return self.rank.report.status == -signal.SIGABRT and self.rank.report.device is not None

    @property
    def was_found_gone(self) -> bool:
        """Its sidecar started after its end, which may have come long before ``at``."""
        return self.rank.report.status is None and not self.rank.report.started

    @property
    def was_waiting(self) -> bool:
        """It ended inside an operation, so it is more likely a victim than the cause."""
        return self.rank.report.waiting


def exits_of(job: Job) -> list[RankExit]:
    """List the ranks that ended badly, earliest first."""
    found = []
    for rank in job.ranks.values():
        report = rank.report
        if (
            report.failure or report.status or report.asked_status or report.stage == "exited"
        ) and (manner := manner_of(report)):
            if report.failure:
                age_s = report.failure.age_s
            else:
                age_s = report.silent_s if report.asked_status else report.exited_s
            found.append(RankExit(rank, manner, rank.node.seen_at - max(age_s, report.exited_s)))
    return sorted(found, key=lambda ended: (ended.at, *_signs_of_a_bystander(ended)))


def _signs_of_a_bystander(ended: RankExit) -> tuple[bool, int]:
    return ended.was_waiting, ended.rank.report.operations


def manner_of(report: RankReport) -> Manner | None:
    if report.failure:
        if report.failure.type == "KeyboardInterrupt":
            return "asked"
        return "struck" if report.failure.in_collective else "raised"
    if report.asked_status is not None:
        if report.asked_status - 128 in (-status for status in _POLITE):
            return "asked"
        return "exited" if report.asked_status else None
    if report.status in _POLITE:
        return "asked"
    has_begun_a_sync = report.device is not None and report.device.sync_s > 0
    if report.status == -signal.SIGABRT and (report.waiting or has_begun_a_sync):
        return "struck"
    if report.status is None or report.status < 0:
        return "killed"
    return "exited" if report.status else None


def _ended_alike(one: RankExit, other: RankExit) -> bool:
    """Tell whether both were killed too close together to say which was first."""
    statuses = {one.rank.report.status, other.rank.report.status}
    is_killed = one.manner == other.manner == "killed" and statuses <= {None, -signal.SIGKILL}
    if not is_killed:
        return False
    earlier, later = sorted((one, other), key=lambda each: each.at)
    return later.at - earlier.at < NEWS_TRAVELS_S or later.was_found_gone


def twins_of(first: RankExit, exits: list[RankExit]) -> list[Rank]:
    """Find the other ranks that may just as well have been the first."""

    def is_twin(other: RankExit) -> bool:
        if other.rank.node is first.rank.node:
            return other.at < first.at
        return other.was_waiting <= first.was_waiting

    return [each.rank for each in exits if is_twin(each) and _ended_alike(each, first)]


def _may_have_brought_down(later: RankExit, first: RankExit) -> bool:
    """``later`` ended of itself, and ``first`` as a launcher's victims do."""
    if later.manner not in ("killed", "exited") or later.rank.report.asked_status is not None:
        return False
    if not first.looks_cleared_up or later.may_be_cleared_up or later.was_waiting:
        return False
    # A library's thread may abort or exit when a peer dies, so that alone is not enough.
    return first.was_waiting or later.rank.report.status in _CRASHES


def _first_on_node(exits: list[RankExit]) -> RankExit:
    """Pick a node's first exit. A launcher may finish off the rest before that rank is gone."""
    first = exits[0]
    for each in exits:
        if each.at - first.at < EXITS_OVERLAP_S and _may_have_brought_down(each, first):
            return each
    awaited = [each for each in exits if not each.was_waiting]
    if len(awaited) == 1 and _ended_alike(awaited[0], first):
        return awaited[0] if awaited[0].at - first.at < EXITS_OVERLAP_S else first
    return first


def first_to_fall(exits: list[RankExit]) -> RankExit | None:
    """Pick the exit that began it. A near tie goes to the better evidence."""
    own = [ended for ended in exits if ended.manner != "struck"]
    by_node: defaultdict[str, list[RankExit]] = defaultdict(list)
    for ended in own:
        by_node[ended.rank.node.id].append(ended)
    near = [
        each
        for each in map(_first_on_node, by_node.values())
        if each.at - own[0].at < NODES_DIFFER_BY_S or _ended_alike(each, own[0])
    ]

    def doubt(ended: RankExit) -> tuple[object, ...]:
        return ended.looks_cleared_up, *_signs_of_a_bystander(ended), ended.at

    return min(near, key=doubt, default=None)


def name_error(error: Failure) -> str:
    message = " ".join(error.message.split())
    if len(message) > _LONGEST_MESSAGE:
        message = message[: _LONGEST_MESSAGE - 3] + "..."
    origin = f" in {error.origin}" if error.origin else ""
    return f"raised {error.type}{origin}" + (f": {message}" if message else "")


def name_failure(report: RankReport) -> str:
    if failure := report.failure:
        return "aborted the job" if failure.type == "Abort" else name_error(failure)
    status = report.status if report.asked_status is None else report.asked_status
    if status is None:
        gone = "died" if report.pid else "has ended"  # Without a pid it was never seen.
        return gone if report.stage == "exited" else "left its script"
    if status >= 0:
        return f"exited with status {status}"
    known = -status in set(signal.Signals)
    return f"died of {signal.Signals(-status).name if known else f'signal {-status}'}"


def recent_thread_error(report: RankReport) -> Failure | None:
    """Return the error of a thread that failed shortly before its rank went quiet."""
    error = report.thread_failure
    if error is None or error.in_collective or (report.failure and report.failure.origin):
        return None
    lasts_s = max(QUEUE_LASTS_S, QUEUE_LASTS_STEPS * (report.step_s or 0.0))
    return error if error.age_s - report.quiet_s < lasts_s else None
