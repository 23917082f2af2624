"""Whom the ranks' errors point to. The ranks that complain are usually the victims."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

from stallwatch_agent.wire.logs import Failure, RankError
from stallwatch_server.diagnosis.from_log.verdicts import LOOK_AT, SAME_BATCHES, SAME_ORDER, likely
from stallwatch_server.diagnosis.from_log.world import World
from stallwatch_server.diagnosis.model import Evidence, Finding, Kind
from stallwatch_server.text.words import agree, format_duration, name_ranks, sentence

_Verdict = tuple[Kind, Iterable[int], str, str]
"""The kind, the suspects, the summary and the advice."""

_POINT_TO_POINT = ("send", "recv", "coalesced")
_WHOLE_LOG = "explain the output of all nodes together, and give --world-size."


def judge_failure(failure: Failure, world: World) -> Finding:
    errors = {error.rank: error for error in failure.errors if error.rank is not None}
    waiting = {r: error for r, error in errors.items() if error.trouble not in ("crash", "idle")}
    silent = world.without(errors)
    kind, suspects, summary, advice = (
        _start_up(failure)
        or _crash(errors)
        or _detected_mismatch(failure, waiting)
        or _left_behind(failure, errors, waiting)
        or _silence(errors, waiting, world)
        or _different_places(list(waiting.values()))
        or _nobody(failure, waiting, silent, world)
    )
    finding = likely(kind, suspects, waiting, summary, advice, _evidence(failure, silent))
    if finding.ranks and failure.first_exit in finding.waiting:
        blame = f" torchrun blames rank {failure.first_exit} only because it exited first."
        finding = replace(finding, summary=finding.summary + blame)
    return replace(finding, stalled_s=max(e.timeout_s or 0 for e in failure.errors) or None)


def _start_up(failure: Failure) -> _Verdict | None:
    if failure.joined is None:
        return None
    summary = "Only {} of {} ranks joined before start-up timed out. PyTorch does not say which."
    advice = "check that every node started, with the same world size, address and port."
    return "startup_stall", (), summary.format(*failure.joined), advice


def _crash(errors: dict[int, RankError]) -> _Verdict | None:
    crashed = [rank for rank, error in errors.items() if error.trouble == "crash"]
    if not crashed:
        return None
    first = min((errors[rank] for rank in crashed), key=lambda error: error.line)
    summary = (
        f"{sentence(name_ranks(crashed))} failed with {first.operation}. The other ranks' errors "
        "follow from that."
    )
    advice = f"start with the error at line {first.line:,} of the log."
    if first.operation == "SIGKILL":
        advice = "look for the out-of-memory killer in that node's kernel log (dmesg)."
    return "rank_failed", crashed, summary, advice


def _detected_mismatch(failure: Failure, waiting: dict[int, RankError]) -> _Verdict | None:
    mismatches = [error for error in waiting.values() if error.trouble == "mismatch"]
    if not mismatches:
        return None
    if verdict := _different_places(mismatches):
        return verdict
    # Only one side was heard before the launcher ended the job.
    heard = [error.rank for error in mismatches if error.rank is not None]
    other = [rank for rank in failure.accused if rank not in heard]
    # All of the larger side name the odd rank, but the odd rank names just one of them.
    suspects = other if len(heard) > 1 else [*heard, *other]
    summary = f"PyTorch found that {name_ranks(heard)} called another collective than "
    summary += f"{name_ranks(other)}." if other else "the rest."
    return "collective_mismatch", suspects, summary, SAME_ORDER


def _left_behind(
    failure: Failure, errors: dict[int, RankError], waiting: dict[int, RankError]
) -> _Verdict | None:
    """Ranks that the log itself shows to be absent."""
    awaited: dict[str | None, int] = defaultdict(int)
    for error in waiting.values():
        awaited[error.group] = max(awaited[error.group], error.sequence or error.enqueued or 0)
    behind = [
        rank
        for rank, error in errors.items()
        if error.trouble == "idle" and (error.enqueued or 0) < awaited.get(error.group, 0)
    ]
    if failure.accused:
        ranks, what = list(failure.accused), "never reached the monitored barrier"
    elif behind:
        ranks, what = behind, "never enqueued the collective that the others wait in"
    else:
        return None
    who = name_ranks(ranks)
    kind: Kind = "collective_mismatch" if all(rank in waiting for rank in ranks) else "blocked"
    advice = LOOK_AT.format(ranks=who) if kind == "blocked" else SAME_ORDER
    return kind, ranks, f"{sentence(who)} {what}. The log does not say why.", advice


def _silence(
    errors: dict[int, RankError], waiting: dict[int, RankError], world: World
) -> _Verdict | None:
    quiet = world.without(waiting)
    if not waiting or not quiet:
        return None
    if len(quiet) > 1 and len(quiet) >= len(waiting):
        # Many silent ranks say little: they may write to another node's log.
        elsewhere = world.seen.isdisjoint(quiet) and errors.keys().isdisjoint(quiet)
        if elsewhere or _different_places(list(waiting.values())):
            return None
    who = name_ranks(quiet)
    if all(error.trouble == "lost peer" for error in waiting.values()):
        summary = (
            f"{sentence(name_ranks(waiting))} lost a peer, and {who} reported nothing, so "
            f"{agree(quiet, 'it', 'one of those')} probably exited early or was killed."
        )
        advice = f"read the last output of {who}, and look for a loop that ends early there."
        return "rank_failed", quiet, summary, advice
    summary = (
        f"{sentence(name_ranks(waiting))} gave up waiting. {sentence(who)} reported no timeout, "
        f"so {agree(quiet, 'it was', 'they were')} probably not in that collective."
    )
    return "blocked", quiet, summary, LOOK_AT.format(ranks=who)


def _different_places(errors: list[RankError]) -> _Verdict | None:
    placed = [error for error in errors if error.operation or error.where]
    sides = sorted(
        _group(placed, _place),
        key=lambda side: (len(side), _in_backward(side)),
        reverse=True,
    )
    if len(sides) < 2:
        return None
    usual, *others = sides
    if all(error.operation in _POINT_TO_POINT for error in placed) or (
        (len(others[0]), _in_backward(others[0])) == (len(usual), _in_backward(usual))
    ):
        summary = "The ranks wait in different places, and none of them stands out."
        return "collective_mismatch", _ranks(placed), summary, SAME_ORDER
    odd = _ranks(error for side in others for error in side)
    summary = (
        f"{sentence(name_ranks(odd))} waited in "
        f"{_name_place(others[0][0]) if len(others) == 1 else 'other places'} while "
        f"{name_ranks(_ranks(usual))} waited in {_name_place(usual[0])}"
    )
    if len(others) == 1 and _in_backward(usual) != _in_backward(others[0]):
        cause = "ran out of batches first" if _in_backward(usual) else "had more batches"
        summary += f", so {agree(odd, 'it', 'they')} probably {cause}."
        return "uneven_batches", odd, summary, SAME_BATCHES.format(join="DDP's Join")
    return "collective_mismatch", odd, summary + ".", SAME_ORDER


def _nobody(
    failure: Failure, waiting: dict[int, RankError], silent: tuple[int, ...], world: World
) -> _Verdict:
    if all(error.trouble == "lost peer" for error in failure.errors):
        summary = "A peer went away, and the log does not say which."
        return "rank_failed", (), summary, _WHOLE_LOG
    if not waiting:
        summary = "A collective timed out, but the log does not say which rank wrote what."
        advice = "have the launcher tag each line (srun --label, mpirun --tag-output)."
        return "transport_stall", (), summary, advice
    who = name_ranks(waiting)
    if silent:
        summary = f"{sentence(who)} timed out. This log has nothing from {name_ranks(silent)}."
        return "transport_stall", (), summary, _WHOLE_LOG
    network = "check the network and the GPUs (NCCL_DEBUG=INFO, dmesg)."
    if world.exact:
        summary = "Every rank entered the same collective, and it never completed."
        return "transport_stall", (), summary, network
    summary = (
        f"{sentence(who)} timed out in one collective. If the job has more ranks, suspect those. "
        "If not, all had entered it and it never completed."
    )
    return "transport_stall", (), summary, f"give --world-size. If it is {world.size}, {network}"


def _evidence(failure: Failure, silent: tuple[int, ...]) -> list[Evidence]:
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
    """A numbered collective is the same one from whichever line it was called."""
    where = error.where if error.sequence is None else None
    return error.operation, error.sequence, error.size, where and where.rpartition("/")[2]


def _in_backward(side: list[RankError]) -> bool:
    return side[0].operation == "backward"


def _group(
    errors: Iterable[RankError], key: Callable[[RankError], Hashable]
) -> list[list[RankError]]:
    groups: dict[Hashable, list[RankError]] = defaultdict(list)
    for error in errors:
        groups[key(error)].append(error)
    return list(groups.values())


def _ranks(errors: Iterable[RankError]) -> tuple[int, ...]:
    return tuple(sorted(error.rank for error in errors if error.rank is not None))
