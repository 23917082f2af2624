"""Ranks wait in operations that cannot pair."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from stallwatch_agent.wire.ledger import Call
from stallwatch_server.diagnosis import profiles
from stallwatch_server.diagnosis.facts.blocking import Holdup
from stallwatch_server.diagnosis.facts.divergence import Divergence
from stallwatch_server.diagnosis.facts.first_divergence import differ_in_operation, divergences
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.facts.ledger_index import (
    MESSAGES,
    difference,
    signature_difference,
)
from stallwatch_server.diagnosis.facts.logged import LoggedMismatch
from stallwatch_server.diagnosis.facts.odd_ranks import Alike, group_by_call, odd_ones, own_branch
from stallwatch_server.diagnosis.facts.rank_groups import (
    RankGroup,
    merged,
    name_call,
    numbers_in,
    positions,
    waiting_group,
)
from stallwatch_server.diagnosis.hypothesis import Hypothesis
from stallwatch_server.diagnosis.kinds import Rule
from stallwatch_server.diagnosis.model import Abstention, Evidence
from stallwatch_server.text.words import agree, name_ranks, sentence

RULE = Rule("mismatched collectives", "code")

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


@RULE.explains(Divergence)
def _cannot_pair(found: Divergence, facts: Facts) -> Hypothesis | Abstention:
    groups = found.groups
    if found.needs_counts:
        return Abstention("the sizes that differ are those of earlier calls")
    if all(group.call is None or group.call.needs in MESSAGES for group in groups):
        return _unmatched_messages(groups)
    places = list(divergences(groups))
    earlier = next(filter(differ_in_operation, places), places[0] if places else None)
    parted = earlier or groups
    by_call = group_by_call(parted)
    blamed = odd_ones(by_call)
    odd = blamed[0][0]
    usual = next((alike[0] for alike in by_call if alike not in blamed), by_call[-1][0])
    if odd.call is None:
        odd, usual = usual, odd
    what = _what_differs(odd, usual)
    ranks = numbers_in(group for alike in blamed for group in alike)
    suspects = set(ranks)
    odd_first = sorted(groups, key=lambda group: group.numbers[0] not in suspects)
    evidence = positions(odd_first)
    if what in ("shape", "type"):
        evidence += _lines(
            parted, lambda _, c: f"passed {c.dtype or 'a tensor'} of shape {c.shape}"
        )
    elif earlier and any(a.call is not b.call for a, b in zip(earlier, groups, strict=True)):
        evidence += _lines(
            earlier,
            lambda group, c: f"submitted {name_call(group.index, c)} where they first parted",
        )
    return Hypothesis(
        ranks=ranks,
        summary=_summary(by_call, odd, usual, what),
        advice=_advice(odd, usual, what),
        evidence=tuple(evidence),
    )


def _what_differs(odd: RankGroup, usual: RankGroup) -> str:
    if odd.call is None or usual.call is None:
        return "operation"
    if odd.index.group_of(odd.call).key != usual.index.group_of(usual.call).key:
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


def _is_habit(group: RankGroup, call: Call) -> bool:
    return any(each.site == call.site and each.op == call.op for each in group.index.ledger.calls)


def _summary(by_call: list[Alike], odd: RankGroup, usual: RankGroup, what: str) -> str:
    def tell(group: RankGroup) -> str:
        ranks = numbers_in(next(alike for alike in by_call if group in alike))
        if group.call is None:
            return f"{name_ranks(ranks)} finished without it"
        at = f" at {group.where}" if group.where else ""
        return f"{name_ranks(ranks)} submitted {group.operation()}{at}"

    if odd is usual:
        return sentence(f"{tell(odd)}, and it cannot pair with what came before.")
    if usual.call is None or not usual.is_counted:
        return sentence(f"{tell(odd)}, but {tell(usual)}.")
    return sentence(f"{tell(odd)}, while {tell(usual)}. They cannot pair: the {what} differs.")


def _advice(odd: RankGroup, usual: RankGroup, what: str) -> str:
    branch = own_branch(odd, usual) or own_branch(usual, odd)
    if branch and what in ("operation", "order", "name"):
        return (
            f"the ranks went different ways at {branch}. Move the collective out of that branch, "
            "or decide on one rank and broadcast the decision."
        )
    if what == "name" and all((group.name or "").startswith("noname.") for group in (odd, usual)):
        return (
            "pass name= to it. Each rank numbers its unnamed operations itself, across all "
            "process sets, and these ranks have made different numbers of them."
        )
    return _ADVICE[what]


def _lines(groups: list[RankGroup], say: Callable[[RankGroup, Call], str]) -> list[Evidence]:
    return merged((g, (say(g, g.call),) * 2, g.where) for g in groups if g.call)


def _unmatched_messages(groups: list[RankGroup]) -> Hypothesis:
    waiting = [group for group in groups if group.call]
    ranks = numbers_in(waiting)
    if ended := numbers_in(group for group in groups if group.call is None):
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
    return Hypothesis(
        ranks=ranks,
        summary=sentence(summary),
        advice=advice,
        evidence=tuple(positions(groups)),
    )


def _cycle(groups: list[RankGroup]) -> str:
    peers = {group.numbers[0]: group.call.peer for group in groups if group.call}
    chain: dict[int | None, None] = {}
    rank: int | None = min(peers)
    while rank is not None and rank not in chain:
        chain[rank] = None
        rank = peers.get(rank)
    if rank is None:
        return ""
    ring = [*list(chain)[list(chain).index(rank) :], rank]
    shown = ring if len(ring) <= 9 else [*ring[:7], "...", rank]
    return f", in the cycle {' -> '.join(map(str, shown))}"


@RULE.explains(Holdup)
def _other_graph(holdup: Holdup, facts: Facts) -> Hypothesis | Abstention:
    """Explain ranks that idle inside compiled graphs which hold different collectives."""
    inside = holdup.idle_in_graphs(facts.graph)
    groups = list(map(waiting_group, inside))
    graphs: defaultdict[frozenset[str], list[RankGroup]] = defaultdict(list)
    for group in groups:
        graphs[frozenset(group.names)].append(group)
    if len(graphs) < 2 or not any(map(facts.graph.blocked_edges, inside)):
        return Abstention("no ranks run different graphs")
    sizes = {names: len(numbers_in(alike)) for names, alike in graphs.items()}
    odd, *_, usual = by_size = sorted(graphs, key=sizes.__getitem__)
    is_tie = sizes[by_size[-2]] == sizes[usual]
    ranks = numbers_in(
        group for names in graphs if is_tie or names != usual for group in graphs[names]
    )
    odd_ranks = numbers_in(graphs[odd])
    verb, names = ("holds", odd - usual) if odd - usual else ("lacks", usual - odd)
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return replace(
        holdup.found,
        ranks=ranks,
        waiting=numbers_in(groups),
        summary=sentence(
            f"{name_ranks(odd_ranks)} {agree(odd_ranks, 'runs', 'run')} another graph than "
            f'{name_ranks(numbers_in(graphs[usual]))}: it {verb} "{min(names)}"{more}.'
        ),
        advice="look for a Python branch or argument that differs between ranks. "
        + profiles.fix("same_graph"),
        evidence=tuple(positions(group for names in by_size for group in graphs[names])),
    )


@RULE.explains(LoggedMismatch)
def _mismatch_in_the_log(found: LoggedMismatch, facts: Facts) -> Hypothesis:
    return Hypothesis(
        ranks=found.ranks,
        summary=found.sign,
        advice=f"{_SAME_EVERYWHERE} Look for one under a condition on the rank or its data, and "
        "for loaders of different lengths.",
    )
