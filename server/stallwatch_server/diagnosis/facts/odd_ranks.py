"""Finds which of several groups of ranks, each in another call, have left the job's way."""

from itertools import pairwise

from stallwatch_server.diagnosis.facts.ledger_index import MESSAGES
from stallwatch_server.diagnosis.facts.rank_groups import RankGroup

_HISTORY_IS_WHOLE_BELOW = 31

Alike = list[RankGroup]
"""Groups that are in the same operation on the same path."""


def group_by_call(groups: list[RankGroup]) -> list[Alike]:
    by_call: dict[object, Alike] = {}
    # Ranks may reach one collective on different paths, so paths part them only at last.
    for by_path in (False, True):
        by_call = {}
        for group in groups:
            call = group.call
            what = call and (call.op, group.name, group.index.group_of(call).key)
            detail = (
                None if not call or call.needs in MESSAGES else (call.peer, call.shape, call.dtype)
            )
            key = what, detail, group.size, by_path and group.path_key
            by_call.setdefault(key, []).append(group)
        if len(by_call) > 1:
            break
    return list(by_call.values())


def _left_the_order(group: RankGroup) -> bool:
    """Tell whether the job has not gone from its previous call to this one before."""
    call = group.call
    if call is None:
        return False
    if call.submitted - sum(each is call for each in group.later) == 1:
        return True
    history = group.index.history(group.index.group_of(call).key)
    is_whole = len(history) < _HISTORY_IS_WHOLE_BELOW
    history = history[: len(history) - len(group.later)]
    places = [at for at, each in enumerate(history) if each is call]
    if not places or not places[-1]:
        return False
    *before, previous = history[: places[-1]]
    if not is_whole and not any(each is previous for each in before):
        return False  # What used to follow it is forgotten.
    if not is_whole and len(places) == 1:
        return False
    return not any(a is previous and b is call for a, b in pairwise([*before, previous]))


def odd_ones(by_call: list[Alike]) -> list[Alike]:
    """Pick those that did something new, or else the fewer. In a tie, return all."""
    strayed = [alike for alike in by_call if _left_the_order(alike[0])]
    if 0 < len(strayed) < len(by_call):
        return strayed
    sizes = [sum(len(group.ranks) for group in alike) for alike in by_call]
    if sizes.count(max(sizes)) > 1:
        return by_call
    return [
        alike for alike, size in zip(by_call, sizes, strict=True) if size < max(sizes)
    ] or by_call
