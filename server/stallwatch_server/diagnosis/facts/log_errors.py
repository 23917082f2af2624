"""Finds what the ranks' errors in a log point to. The ranks that complain are usually victims."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

from stallwatch_agent.wire.logs import FailedAttempt, RankError
from stallwatch_server.diagnosis.facts.blocking import NobodyMissing
from stallwatch_server.diagnosis.facts.logged import (
    Absent,
    JoinTimeout,
    LoggedExit,
    LoggedMismatch,
    LoggedWorld,
    Place,
    divergence_of,
)
from stallwatch_server.diagnosis.hypothesis import Situation
from stallwatch_server.diagnosis.model import Evidence
from stallwatch_server.text.words import format_duration, name_ranks, sentence

_POINT_TO_POINT = ("send", "recv", "coalesced")

Errors = dict[int, RankError]


def situation_of_errors(failure: FailedAttempt, world: LoggedWorld) -> Situation:
    errors = {error.rank: error for error in failure.errors if error.rank is not None}
    waiting = {r: error for r, error in errors.items() if error.trouble not in ("crash", "idle")}
    crashes = [error for error in errors.values() if error.trouble == "crash"]
    silent = world.without(errors)
    found: Situation
    if failure.joined:
        found = JoinTimeout(joined=failure.joined[0], size=failure.joined[1])
    elif crashes:
        found = LoggedExit(ranks=_ranks(crashes), error=min(crashes, key=lambda error: error.line))
    else:
        found = (
            _detected_mismatch(failure, waiting)
            or _left_behind(failure, errors, waiting)
            or _silence(errors, waiting, world)
            or _different_places(list(waiting.values()))
            or _nobody(failure, waiting, silent, world)
        )
    return replace(
        found,
        waiting=tuple(waiting),
        evidence=tuple(_evidence(failure, silent)),
        stalled_s=max(error.timeout_s or 0 for error in failure.errors) or None,
    )


def _detected_mismatch(failure: FailedAttempt, waiting: Errors) -> Situation | None:
    mismatches = [error for error in waiting.values() if error.trouble == "mismatch"]
    if found := _different_places(mismatches):
        return found
    if not mismatches:
        return None
    # Only one side was heard before the launcher ended the job.
    heard = _ranks(mismatches)
    other = tuple(rank for rank in failure.accused if rank not in heard)
    rest = name_ranks(other) if other else "the rest"
    sign = f"The framework found that {name_ranks(heard)} called another collective than {rest}."
    # All of the larger side name the odd rank, but the odd rank names just one of them.
    return LoggedMismatch(
        ranks=other if len(heard) > 1 else tuple(sorted(heard + other)), sign=sign
    )


def _left_behind(failure: FailedAttempt, errors: Errors, waiting: Errors) -> Situation | None:
    """Find the ranks that the log itself shows to be absent."""
    if accused := failure.accused:
        sign = "never reached the monitored barrier"
        if all(rank in waiting for rank in accused):
            return LoggedMismatch(ranks=accused, sign=f"{sentence(name_ranks(accused))} {sign}.")
        return Absent(ranks=accused, sign=sign)
    awaited: dict[str | None, int] = defaultdict(int)
    for error in waiting.values():
        awaited[error.group] = max(awaited[error.group], error.sequence or error.enqueued or 0)
    idle = (error for error in errors.values() if error.trouble == "idle")
    behind = _ranks(error for error in idle if (error.enqueued or 0) < awaited[error.group])
    sign = "never enqueued the collective that the others wait in"
    return Absent(ranks=behind, sign=sign) if behind else None


def _silence(errors: Errors, waiting: Errors, world: LoggedWorld) -> Situation | None:
    quiet = world.without(waiting)
    if not waiting or not quiet:
        return None
    if len(quiet) > 1 and len(quiet) >= len(waiting):
        # Many silent ranks say little: they may write to another node's log.
        elsewhere = world.seen.isdisjoint(quiet) and errors.keys().isdisjoint(quiet)
        if elsewhere or _different_places(list(waiting.values())):
            return None
    if all(error.trouble == "lost peer" for error in waiting.values()):
        return LoggedExit(ranks=quiet)
    sign = f"reported no timeout, and so probably never came to where {name_ranks(waiting)} gave up"
    return Absent(ranks=quiet, sign=sign)


def _different_places(errors: list[RankError]) -> Situation | None:
    placed = [error for error in errors if error.operation or error.where]
    places = [
        Place(_ranks(same), _name_place(same[0]), same[0].where, same[0].operation == "backward")
        for same in _group(placed, _place)
    ]
    if len(places) < 2:
        return None
    if all(error.operation in _POINT_TO_POINT for error in placed):
        sign = "The ranks wait for messages in different places, and none of them stands out."
        return LoggedMismatch(ranks=_ranks(placed), sign=sign)
    return divergence_of(places, "torch.distributed")


def _nobody(
    failure: FailedAttempt, waiting: Errors, silent: tuple[int, ...], world: LoggedWorld
) -> Situation:
    if all(error.trouble == "lost peer" for error in failure.errors):
        return LoggedExit()
    who = sentence(name_ranks(waiting))
    if not waiting:
        doubt = "A collective timed out, but the log does not say which rank wrote what."
        advice = "have the launcher tag each line (srun --label, mpirun --tag-output)."
    elif silent:
        doubt = f"{who} timed out. This log has nothing from {name_ranks(silent)}."
        advice = "explain the output of all nodes together, and give --world-size."
    else:
        doubt = (
            f"{who} timed out in one collective. If the job has more ranks, suspect those. "
            "If not, all had entered it and it never completed."
        )
        advice = f"give --world-size. If it is {world.size}, check the network and the GPUs."
    return NobodyMissing(unseen=None if world.exact and not silent else (doubt, advice))


def _evidence(failure: FailedAttempt, silent: tuple[int, ...]) -> list[Evidence]:
    timeout_s = max(error.timeout_s or 0 for error in failure.errors)

    def line_of(error: RankError) -> tuple[str, str | None]:
        return _describe(error, timeout_s), error.where

    lines = [
        Evidence(_ranks(group), *line_of(group[0])) for group in _group(failure.errors, line_of)
    ]
    if silent and any(line.ranks for line in lines):
        lines.append(Evidence(silent, "reported no error"))
    return lines


def _describe(error: RankError, timeout_s: float) -> str:
    if error.trouble == "crash":
        return f"failed with {error.operation}"
    if error.trouble in ("idle", "pending") and error.completed is not None:
        return f"last enqueued {error.enqueued}, last completed {error.completed}"
    what = f"waited in {_name_place(error)}"
    if error.enqueued is not None:
        what += f", last enqueued {error.enqueued}"
    if timeout_s and error.trouble != "mismatch":
        what += f" (timeout {format_duration(timeout_s)})"
    return what


def _name_place(error: RankError) -> str:
    name = error.operation or "a collective"
    if error.sequence is not None:
        name += f" #{error.sequence}"
    return f"{name} of size {error.size}" if error.size else name


def _place(error: RankError) -> Hashable:
    """Identify where it waited. A numbered collective is the same from whichever line."""
    where = error.where if error.sequence is None else None
    return error.operation, error.sequence, error.size, where and where.rpartition("/")[2]


def _group(
    errors: Iterable[RankError], key: Callable[[RankError], Hashable]
) -> list[list[RankError]]:
    groups: dict[Hashable, list[RankError]] = defaultdict(list)
    for error in errors:
        groups[key(error)].append(error)
    return list(groups.values())


def _ranks(errors: Iterable[RankError]) -> tuple[int, ...]:
    return tuple(sorted(error.rank for error in errors if error.rank is not None))
