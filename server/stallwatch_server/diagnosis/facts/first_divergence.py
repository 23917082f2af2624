"""Finds where ranks first submitted different collectives, which may have paired silently."""

from collections.abc import Iterator
from dataclasses import replace

from stallwatch_server.diagnosis.facts.ledger_index import difference, signature_difference
from stallwatch_server.diagnosis.facts.rank_groups import RankGroup


def divergences(groups: list[RankGroup]) -> Iterator[list[RankGroup]]:
    """Yield the groups as they stood at each remembered place where they differ, earliest first."""
    first = next((group for group in groups if group.call), groups[0])
    communicator = first.index.group_of(first.call) if first.call else None
    copies = [group.index.groups.get(communicator.key) for group in groups] if communicator else []
    if communicator is None or communicator.pairing != "order" or None in copies:
        return
    latest = min(copy.submitted for copy in copies if copy)
    for number in range(max(latest - len(communicator.recent), 0) + 1, latest + 1):
        calls = [
            call for group in groups if (call := group.index.call_at(communicator.key, number))
        ]
        if len(calls) == len(groups) and any(
            difference(calls[0], call) or signature_difference(calls[0], call) for call in calls
        ):
            yield [_rewound(group, communicator.key, number) for group in groups]


def _rewound(group: RankGroup, key: str, number: int) -> RankGroup:
    history = group.index.history(key)
    place = len(history) - 1 - (group.index.groups[key].submitted - number)
    later = tuple(history[place + 1 :])
    is_past = group.is_past or bool(later) or group.call is None
    return replace(group, call=history[place], later=later, is_past=is_past)


def differ_in_operation(groups: list[RankGroup]) -> bool:
    calls = [group.call for group in groups if group.call]
    return any(difference(calls[0], call) for call in calls)


def cannot_pair(groups: list[RankGroup]) -> bool:
    """Tell whether they have submitted different things in one place, or under one name."""
    calls = [group.call for group in groups if group.call]
    if groups[0].name is not None and len({group.name for group in groups}) == 1:
        return any(difference(calls[0], c) or signature_difference(calls[0], c) for c in calls)
    return any(divergences(groups))
