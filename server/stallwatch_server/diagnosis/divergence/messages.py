"""Ranks wait for messages that nobody will match."""

from stallwatch_server.diagnosis.divergence.sides import Side, numbers_in, positions
from stallwatch_server.diagnosis.model import Finding
from stallwatch_server.text.words import agree, name_ranks, sentence


def describe_unmatched(sides: list[Side]) -> Finding:
    waiting = [side for side in sides if side.call]
    ranks = numbers_in(waiting)
    if ended := numbers_in(side for side in sides if side.call is None):
        summary = (
            f"{name_ranks(ranks)} {agree(ranks, 'waits', 'wait')} for a message that "
            f"{name_ranks(ended)} finished without matching."
        )
        advice = "give every send its receive, with the same peer, tag and communicator."
    else:
        summary = f"{name_ranks(ranks)} wait for one another's messages{_cycle(waiting)}."
        advice = (
            "let one side send first and the other receive first, or use a combined or "
            "non-blocking call. Check also that the tags agree."
        )
    return Finding(
        kind="collective_mismatch",
        severity="page",
        certainty="proven",
        ranks=ranks,
        summary=sentence(summary),
        advice=advice,
        evidence=tuple(positions(sides)),
    )


def _cycle(sides: list[Side]) -> str:
    peers = {side.numbers[0]: side.call.peer for side in sides if side.call}
    trail: dict[int | None, None] = {}
    rank: int | None = min(peers)
    while rank is not None and rank not in trail:
        trail[rank] = None
        rank = peers.get(rank)
    if rank is None:
        return ""
    ring = [*list(trail)[list(trail).index(rank) :], rank]
    shown = ring if len(ring) <= 9 else [*ring[:7], "...", rank]
    return f", in the cycle {' -> '.join(map(str, shown))}"
