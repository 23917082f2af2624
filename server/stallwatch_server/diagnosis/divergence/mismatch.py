"""Ranks wait in operations that cannot pair."""

from itertools import pairwise

from stallwatch_agent.wire.ledger import Call
from stallwatch_server.diagnosis.divergence.messages import describe_unmatched
from stallwatch_server.diagnosis.divergence.parting import differ_in_operation, partings
from stallwatch_server.diagnosis.divergence.sides import (
    Side,
    is_branch,
    line_of,
    merged,
    name_call,
    numbers_in,
    positions,
    shared_length,
)
from stallwatch_server.diagnosis.model import Evidence, Finding
from stallwatch_server.diagnosis.waits.book import MESSAGES, difference, signature_difference
from stallwatch_server.text.words import name_ranks, sentence

_HISTORY_IS_WHOLE_BELOW = 31
_SAME_EVERYWHERE = "make every rank submit the same collectives in the same order."
_ADVICE = {
    "name": "give the tensor the same name on every rank, and submit it on all of them or on none.",
    "root": "pass the same root on every rank.",
    "shape": "give the tensor the same shape on every rank; pad it, or use an allgather.",
    "type": "convert the tensor to the same element type on every rank.",
    "group": "pass the same group on every rank that takes part.",
    "order": _SAME_EVERYWHERE,
    "operation": _SAME_EVERYWHERE,
}

Camp = list[Side]
"""Sides that are in the same operation at the same line."""


def find_mismatch(sides: list[Side]) -> Finding:
    if all(side.call is None or side.call.needs in MESSAGES for side in sides):
        return describe_unmatched(sides)
    places = list(partings(sides))
    earlier = next(filter(differ_in_operation, places), places[0] if places else None)
    parted = earlier or sides
    camps = _camps(parted)
    blamed = _blame(camps)
    odd = blamed[0][0]
    usual = next((camp[0] for camp in camps if camp not in blamed), camps[-1][0])
    if odd.call is None:
        odd, usual = usual, odd
    what = _what_differs(odd, usual)
    ranks = numbers_in(side for camp in blamed for side in camp)
    suspects = set(ranks)
    odd_first = sorted(sides, key=lambda side: side.numbers[0] not in suspects)
    evidence = positions(odd_first)
    if what in ("shape", "type"):
        evidence += _signatures(parted)
    elif earlier and any(a.call is not b.call for a, b in zip(earlier, sides, strict=True)):
        evidence += _at_parting(earlier)
    return Finding(
        kind="collective_mismatch",
        severity="page",
        certainty="proven",
        ranks=ranks,
        summary=_summary(camps, odd, usual, what),
        advice=_advice(odd, usual, what),
        evidence=tuple(evidence),
    )


def _camps(sides: list[Side]) -> list[Camp]:
    camps: dict[object, Camp] = {}
    # Ranks may reach one collective from different lines, so lines part them only at last.
    for by_line in (False, True):
        camps = {}
        for side in sides:
            call = side.call
            key = call and (call.op, side.name, side.book.group_of(call).key)
            detail = (
                None if not call or call.needs in MESSAGES else (call.peer, call.shape, call.dtype)
            )
            camps.setdefault((key, detail, by_line and side.where), []).append(side)
        if len(camps) > 1:
            break
    return list(camps.values())


def _left_the_order(side: Side) -> bool:
    """The job has not gone from its previous call to this one before."""
    call = side.call
    if call is None:
        return False
    if call.submitted - sum(each is call for each in side.later) == 1:
        return True
    history = side.book.history(side.book.group_of(call).key)
    is_whole = len(history) < _HISTORY_IS_WHOLE_BELOW
    history = history[: len(history) - len(side.later)]
    places = [index for index, each in enumerate(history) if each is call]
    if not places or not places[-1]:
        return False
    *before, previous = history[: places[-1]]
    if not is_whole and not any(each is previous for each in before):
        return False  # What used to follow it is forgotten.
    if not is_whole and len(places) == 1:
        return False
    return not any(a is previous and b is call for a, b in pairwise([*before, previous]))


def _blame(camps: list[Camp]) -> list[Camp]:
    strayed = [camp for camp in camps if _left_the_order(camp[0])]
    if 0 < len(strayed) < len(camps):
        return strayed
    sizes = [sum(len(side.ranks) for side in camp) for camp in camps]
    if sizes.count(max(sizes)) > 1:
        return _turned_off(camps) or camps
    return [camp for camp, size in zip(camps, sizes, strict=True) if size < max(sizes)] or camps


def _turned_off(camps: list[Camp]) -> list[Camp]:
    """Those inside a branch that no other took."""
    return [
        camp
        for camp in camps
        if all(_own_branch(camp[0], other[0]) for other in camps if other is not camp)
    ]


def _what_differs(odd: Side, usual: Side) -> str:
    if odd.call is None or usual.call is None:
        return "operation"
    if odd.book.group_of(odd.call).key != usual.book.group_of(usual.call).key:
        return "group" if odd.call.op == usual.call.op else "operation"
    if odd.call.op != usual.call.op or odd.name != usual.name:
        if odd.where == usual.where and odd.call.op == usual.call.op:
            return "name"
        return (
            "order"
            if _is_habit(odd, usual.call) and _is_habit(usual, odd.call)
            else ("name" if odd.call.op == usual.call.op else "operation")
        )
    return difference(odd.call, usual.call) or signature_difference(odd.call, usual.call) or "order"


def _is_habit(side: Side, call: Call) -> bool:
    return any(each.site == call.site and each.op == call.op for each in side.book.ledger.calls)


def _summary(camps: list[Camp], odd: Side, usual: Side, what: str) -> str:
    def tell(side: Side) -> str:
        ranks = numbers_in(next(camp for camp in camps if side in camp))
        if side.call is None:
            return f"{name_ranks(ranks)} finished without it"
        at = f" at {side.where}" if side.where else ""
        return f"{name_ranks(ranks)} submitted {side.operation()}{at}"

    if odd is usual:
        return sentence(f"{tell(odd)}, and it cannot pair with what came before.")
    if usual.call is None:
        return sentence(f"{tell(odd)}, but {tell(usual)}.")
    return sentence(f"{tell(odd)}, while {tell(usual)}. They cannot pair: the {what} differs.")


def _own_branch(side: Side, other: Side) -> str | None:
    own = side.path[shared_length(side.path, other.path) :]
    return next((line_of(step) for step in own if is_branch(step)), None)


def _advice(odd: Side, usual: Side, what: str) -> str:
    branch = _own_branch(odd, usual) or _own_branch(usual, odd)
    if branch and what in ("operation", "order", "name"):
        return (
            f"the ranks went different ways at {branch}. Move the collective out of that branch, "
            "or decide on one rank and broadcast the decision."
        )
    if what == "name" and all((side.name or "").startswith("noname.") for side in (odd, usual)):
        return (
            "pass name= to it. Each rank numbers its unnamed operations itself, across all "
            "process sets, and these ranks have made different numbers of them."
        )
    return _ADVICE[what]


def _signatures(sides: list[Side]) -> list[Evidence]:
    return merged(
        (
            side,
            (f"passed {side.call.dtype or 'a tensor'} of shape {side.call.shape}",) * 2,
            side.where,
        )
        for side in sides
        if side.call
    )


def _at_parting(sides: list[Side]) -> list[Evidence]:
    return merged(
        (
            side,
            (f"submitted {name_call(side.book, side.call)} where they first parted",) * 2,
            side.where,
        )
        for side in sides
        if side.call
    )
