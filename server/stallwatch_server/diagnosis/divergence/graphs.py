"""Ranks that are idle inside compiled graphs, of whose progress nothing can be seen."""

from collections import defaultdict
from dataclasses import replace

from stallwatch_server.diagnosis.divergence.sides import Side, numbers_in, positions
from stallwatch_server.diagnosis.model import Finding
from stallwatch_server.text.words import agree, name_ranks, sentence

_SAME_GRAPH = "Make every rank trace the same graph: names inside one depend on all else in it."


def explain_idle_graphs(blocked: Finding, sides: list[Side], all_submitted: bool) -> Finding:
    camps: defaultdict[frozenset[str], list[Side]] = defaultdict(list)
    for side in sides:
        camps[frozenset(side.names)].append(side)
    if all_submitted or len(camps) == 1:
        return replace(
            blocked,
            summary="The ranks are idle inside their graphs, and no collective completes.",
            advice="look at the input pipeline that the graph reads, and at the network. "
            + _SAME_GRAPH,
        )
    sizes = {names: len(numbers_in(camp)) for names, camp in camps.items()}
    odd, *_, usual = by_size = sorted(camps, key=sizes.__getitem__)
    is_tie = sizes[by_size[-2]] == sizes[usual]
    ranks = numbers_in(side for names in camps if is_tie or names != usual for side in camps[names])
    odd_ranks = numbers_in(camps[odd])
    verb, names = ("holds", odd - usual) if odd - usual else ("lacks", usual - odd)
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return replace(
        blocked,
        kind="collective_mismatch",
        ranks=ranks,
        waiting=tuple(sorted(set(numbers_in(sides)).difference(ranks))),
        summary=sentence(
            f"{name_ranks(odd_ranks)} {agree(odd_ranks, 'runs', 'run')} another graph than "
            f'{name_ranks(numbers_in(camps[usual]))}: it {verb} "{min(names)}"{more}.'
        ),
        advice=f"look for a Python branch or argument that differs between ranks. {_SAME_GRAPH}",
        evidence=tuple(positions(side for names in by_size for side in camps[names])),
    )
