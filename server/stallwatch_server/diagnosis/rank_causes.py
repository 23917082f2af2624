"""Words the causes of single ranks as one summary, with its evidence."""

from collections import defaultdict
from collections.abc import Iterable

from stallwatch_server.diagnosis.hypothesis import Explained
from stallwatch_server.diagnosis.model import Evidence, Rank, numbers_of
from stallwatch_server.diagnosis.wording import of_several
from stallwatch_server.text.words import agree, name_ranks, sentence

_GROUPS_SHOWN = 6
_HEAVY_PRESSURE = 0.25


def group_alike(explained: Iterable[Explained]) -> list[list[Explained]]:
    """Group the ranks that are in the same state at the same lines, the rarest first."""
    groups: defaultdict[object, list[Explained]] = defaultdict(list)
    for rank, cause in explained:
        where = cause.lines[0][1] if cause.lines else None
        groups[cause.state, where].append((rank, cause))
    return sorted(groups.values(), key=lambda group: (len(group), group[0][0].number))


def numbers(explained: Iterable[Explained]) -> tuple[int, ...]:
    return numbers_of(rank for rank, _ in explained)


def evidence_of(groups: list[list[Explained]]) -> list[Evidence]:
    evidence = []
    for group in groups[:_GROUPS_SHOWN]:
        ranks = numbers(group)
        first, cause = group[0]
        for at, (what, where) in enumerate(cause.lines):
            is_common = all(other.lines[at : at + 1] == ((what, where),) for _, other in group)
            seen_on = "" if is_common else f" (seen on rank {first.number})"
            evidence.append(Evidence(ranks, of_several(what, len(ranks)) + seen_on, where))
        if first.report.process is not None and first.report.stage != "finalizing":
            evidence += [Evidence(ranks, unseen) for unseen in first.report.process.unseen]
        evidence += _pressure(first)
    if rest := [each for group in groups[_GROUPS_SHOWN:] for each in group]:
        evidence.append(Evidence(numbers(rest), "in other places"))
    return evidence


def _pressure(rank: Rank) -> list[Evidence]:
    """Say if the rank's whole node stalls on memory or I/O, which may be why the rank does."""
    found = rank.node.evidence.get("pressure")
    return [
        Evidence((rank.number,), f"its node stalls on {each.name} {each.value:.0%} of the time")
        for each in (found and found.readings) or ()
        if each.value >= _HEAVY_PRESSURE
    ]


def summary_of(groups: list[list[Explained]], waiting: tuple[int, ...]) -> str:
    state = groups[0][0][1].state
    ranks = numbers(each for group in groups if group[0][1].state == state for each in group)
    summary = f"{sentence(name_ranks(ranks))} {agree(ranks, 'is', 'are')} {state}."
    if waiting:
        verb = agree(waiting, "waits", "wait")
        summary += f" {sentence(name_ranks(waiting))} {verb} for {agree(ranks, 'it', 'them')}."
    return summary + groups[0][0][1].remark
