"""Finds the ranks that a log's messages name, which counts for more than anybody's silence."""

from stallwatch_agent.wire.logs import Accusation, Charge, FailedAttempt, RankError
from stallwatch_server.diagnosis.facts.logged import (
    Absent,
    JoinTimeout,
    LoggedExit,
    LoggedMismatch,
    LoggedWorld,
)
from stallwatch_server.diagnosis.hypothesis import Situation
from stallwatch_server.text.words import agree, name_ranks, sentence


def named(failure: FailedAttempt, charge: Charge) -> tuple[int, ...]:
    return tuple(sorted({rank for each in _charged(failure, charge) for rank in each.ranks}))


def _charged(failure: FailedAttempt, charge: Charge) -> list[Accusation]:
    return [each for each in failure.accusations if each.charge == charge]


def find_unjoined(failure: FailedAttempt) -> JoinTimeout | None:
    if not (joining := _charged(failure, "joining")):
        return None
    ranks = named(failure, "joining")
    counts = next((each.arrived for each in joining if each.arrived), None)
    address = next((each.subject for each in joining if each.subject), None)
    if ranks:
        sign = f"{name_ranks(ranks)} had not joined when start-up timed out."
    elif counts and counts[0] > counts[1]:
        sign = f"start-up counted {counts[0]} ranks in a world of {counts[1]}, and timed out. "
        sign += "Another job or an earlier attempt uses the same store, or the size is wrong."
    elif counts:
        sign = f"only {counts[0]} of {counts[1]} ranks joined before start-up timed out. "
        sign += "The log does not say which."
    elif address:
        sign = f"start-up failed, because nothing answered at {address}."
    else:
        sign = "start-up timed out before all ranks had joined. The log does not say which had."
    return JoinTimeout(ranks=ranks, sign=sign)


def find_named(
    failure: FailedAttempt, waiting: dict[int, RankError], world: LoggedWorld
) -> Situation | None:
    if ranks := named(failure, "no heartbeat"):
        sign = f"{name_ranks(ranks)} stopped sending heartbeats: killed, crashed or cut off."
        return LoggedExit(ranks=ranks, sign=sign)
    if found := _at_barriers(failure, world) or _at_monitored_barrier(failure, waiting):
        return found
    if ranks := named(failure, "never enqueued"):
        return Absent(ranks=ranks, sign="never enqueued the collective that the others wait in")
    if 0 in waiting:
        return None  # The rest name rank 0 because it leads, whoever held it up.
    if named(failure, "no answer"):
        sign = "did not answer in the monitored barrier, which it leads"
        return Absent(ranks=(0,), sign=sign)
    if named(failure, "no communicator"):
        sign = "did not come to a group's first collective, where it sets up NCCL for the others"
        return Absent(ranks=(0,), sign=sign)
    if named(failure, "no leader"):
        sign = "the others lost rank 0, which coordinates them: it has ended, or is cut off."
        return LoggedExit(ranks=(0,), sign=sign)
    return None


def _at_monitored_barrier(
    failure: FailedAttempt, waiting: dict[int, RankError]
) -> Situation | None:
    if not (ranks := named(failure, "monitored barrier")):
        return None
    own = [waiting.get(rank) for rank in ranks]
    if all(e and e.trouble == "timeout" and e.operation != "monitored_barrier" for e in own):
        sign = f"{name_ranks(ranks)} waited in another collective than the monitored barrier."
        return LoggedMismatch(ranks=ranks, sign=sentence(sign))
    return Absent(ranks=ranks, sign="did not reach the monitored barrier in time")


def _at_barriers(failure: FailedAttempt, world: LoggedWorld) -> Situation | None:
    """Read barriers that say who has missed them. The one that most ranks came to tells most."""
    barriers = sorted(
        (each for each in _charged(failure, "barrier") if each.ranks), key=lambda b: len(b.ranks)
    )
    if not barriers:
        return _at_shutdown(failure, world)
    usual, odd = barriers[0], barriers[-1]
    if set(usual.ranks).isdisjoint(odd.ranks):
        is_tie = len(usual.ranks) == len(odd.ranks)
        sign = (
            f'Barrier "{usual.subject}" waited for {name_ranks(usual.ranks)}, while barrier '
            f'"{odd.subject}" waited for {name_ranks(odd.ranks)}.'
        )
        return LoggedMismatch(ranks=tuple(sorted(usual.ranks + odd.ranks * is_tie)), sign=sign)
    barrier = f'barrier "{usual.subject}"' if usual.subject else "a barrier"
    return Absent(ranks=usual.ranks, sign=f"did not reach {barrier} in time{_others(usual)}")


def _at_shutdown(failure: FailedAttempt, world: LoggedWorld) -> Situation | None:
    barrier = next((each for each in _charged(failure, "shutdown") if each.ranks), None)
    if barrier is None:
        return None
    came, size = barrier.arrived or (0, 0)
    if 0 < came < size - came == len(barrier.ranks):
        early = tuple(rank for rank in world.without(barrier.ranks) if rank < size)
        sign = (
            f"{name_ranks(early)} came to the end of {agree(early, 'its', 'their')} script, or "
            f"raised, while {name_ranks(barrier.ranks)} went on."
        )
        return LoggedExit(ranks=early, sign=sign)
    sign = f"had not finished when the wait at shutdown timed out{_others(barrier)}"
    return Absent(ranks=barrier.ranks, sign=sign)


def _others(barrier: Accusation) -> str:
    """The message lists only so many."""
    came, size = barrier.arrived or (0, 0)
    unnamed = size - came - len(barrier.ranks)
    return f", like {unnamed:,} more that the log does not name" if unnamed > 0 else ""
