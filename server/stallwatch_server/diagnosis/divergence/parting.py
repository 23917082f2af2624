"""MPI and gloo may pair different collectives silently. This finds where that began."""

from collections.abc import Iterator
from dataclasses import replace

from stallwatch_server.diagnosis.divergence.sides import Side
from stallwatch_server.diagnosis.waits.book import difference, signature_difference


def partings(sides: list[Side]) -> Iterator[list[Side]]:
    """The sides as they stood at each remembered place where they differ, earliest first."""
    first = next((side for side in sides if side.call), sides[0])
    group = first.book.group_of(first.call) if first.call else None
    copies = [side.book.groups.get(group.key) for side in sides] if group else []
    if group is None or group.pairing != "order" or None in copies:
        return
    latest = min(copy.submitted for copy in copies if copy)
    for number in range(max(latest - len(group.recent), 0) + 1, latest + 1):
        calls = [call for side in sides if (call := side.book.call_at(group.key, number))]
        if len(calls) == len(sides) and any(
            difference(calls[0], call) or signature_difference(calls[0], call) for call in calls
        ):
            yield [_rewound(side, group.key, number) for side in sides]


def _rewound(side: Side, key: str, number: int) -> Side:
    history = side.book.history(key)
    place = len(history) - 1 - (side.book.groups[key].submitted - number)
    later = tuple(history[place + 1 :])
    is_past = side.is_past or bool(later) or side.call is None
    return replace(side, call=history[place], later=later, is_past=is_past)


def differ_in_operation(sides: list[Side]) -> bool:
    calls = [side.call for side in sides if side.call]
    return any(difference(calls[0], call) for call in calls)


def cannot_pair(sides: list[Side]) -> bool:
    """They have submitted different things in one place, or under one name."""
    calls = [side.call for side in sides if side.call]
    if sides[0].name is not None and len({side.name for side in sides}) == 1:
        return any(difference(calls[0], c) or signature_difference(calls[0], c) for c in calls)
    return any(partings(sides))
