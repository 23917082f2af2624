"""Finds where ranks first submitted different collectives, which may have paired silently."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from stallwatch_agent.wire.ledger import Call, Group
from stallwatch_server.diagnosis.facts.ledger_index import (
    MESSAGES,
    difference,
    signature_difference,
)
from stallwatch_server.diagnosis.facts.lineup import Lane, Lineup, Split
from stallwatch_server.diagnosis.facts.paths import Path, PathKey, fork_depth, key_of
from stallwatch_server.diagnosis.facts.rank_groups import RankGroup, is_loop

_MOST_GROUPS = 16
_NEW_GROUPS_OPERATIONS = 2


@dataclass(frozen=True)
class FirstDivergence:
    groups: list[RankGroup]
    """As they stood there."""
    place: int = 0
    """Among the collectives of ``communicator``; 0 where the histories could not be lined up."""
    communicator: str = ""
    previous: Path | None = None
    """That of the call before."""
    step: int | None = None
    """How many steps had been made."""
    is_exact: bool = True
    """False where they parted at some earlier step, which is forgotten."""
    forgotten: frozenset[RankGroup] = frozenset()
    """Those whose call in that place is not known."""


def find_first(groups: list[RankGroup]) -> FirstDivergence:
    """Look back through the histories. If they show nothing, the ranks part where they stand."""
    found = [first for each in _communicators(groups) if (first := _first_in(groups, each))]
    if found:
        # A call that never waits shows its mismatch only later, and in another group.
        return max(found, key=lambda first: (not _is_awaited(first, groups), len(first.groups)))
    places = list(divergences(groups))
    there = next(filter(differ_in_operation, places), places[0] if places else groups)
    steps = [_step_of(group) for group in there if group.call]
    return FirstDivergence(there, step=min(filter(None, steps), default=None))


def _is_awaited(first: FirstDivergence, groups: list[RankGroup]) -> bool:
    return any(g.call and g.index.group_of(g.call).key == first.communicator for g in groups)


def _communicators(groups: list[RankGroup]) -> list[Group]:
    """List those that ranks wait in, and those whose calls never wait and may have caused that."""
    waiting = [(g.index, g.call) for g in groups if g.call and g.call.needs not in MESSAGES]
    awaited = {index.group_of(call).key: index.group_of(call) for index, call in waiting}
    is_new = any(0 < group.submitted <= _NEW_GROUPS_OPERATIONS for group in awaited.values())
    for index, _ in waiting[:_MOST_GROUPS] if is_new and len(awaited) > 1 else ():
        for key, group in index.groups.items():
            if {call.needs for call in index.calls_in(key)} == {"none"}:
                awaited = {key: group} | awaited
    return list(awaited.values())[:_MOST_GROUPS]


def _first_in(groups: list[RankGroup], communicator: Group) -> FirstDivergence | None:
    runs = [range(*run) for run in communicator.members]
    members = [
        group
        for group in groups
        if communicator.key in group.index.groups or any(group.numbers[0] in run for run in runs)
    ]
    if not all(group.is_counted for group in members):
        return None
    lineup = Lineup((group.index for group in members), communicator)
    split = lineup.split()
    if split is None:
        return None
    there, forgotten = [], set()
    for group in members:
        lane = lineup.lane_of[group.index]
        place = split.places[lane]
        is_here = group.call and group.index.group_of(group.call).key == communicator.key
        if place in lane.entries:
            there.append(_at(group, Lane(group.index, lane.key, lane.prefix), place))
        elif place <= lane.end:
            there.append(_nearest(group, lane, split))
            forgotten.add(there[-1])
        elif not is_here or (group.call and group.call.needs in MESSAGES):
            there.append(replace(group, prefix=lane.prefix))
    if len({_what(group) for group in there}) < 2:
        return None  # The rest only wait in a call that all have made.
    return _describe(there, split, frozenset(forgotten), communicator.key)


def _nearest(group: RankGroup, lane: Lane, split: Split) -> RankGroup:
    """Place ranks whose call is forgotten at their nearest other call to one that is known."""
    known = next(e.path(e.entries[at].call) for e, at in split.places.items() if at in e.entries)
    others = [call for call in lane.calls if key_of(lane.path(call)) != key_of(known)]
    call = max(
        others, key=lambda c: (fork_depth(lane.path(c), known), c.submitted), default=group.call
    )
    return replace(group, call=call, name=None, prefix=lane.prefix)


def _what(group: RankGroup) -> tuple[object, PathKey]:
    call = group.call
    return call and (call.op, call.peer, group.index.group_of(call).key), group.path_key


def _at(group: RankGroup, lane: Lane, place: int) -> RankGroup:
    call = lane.entries[place].call
    history = group.index.history(lane.key)
    later = tuple(history[max(len(history) - (lane.end - place), 0) :])
    if call is group.call and (not later or lane.end != group.index.groups[lane.key].submitted):
        return replace(group, prefix=lane.prefix)
    if all(each is group.call for each in (call, *later)):
        return replace(group, later=later, prefix=lane.prefix)
    return replace(group, call=call, name=None, later=later, is_past=True, prefix=lane.prefix)


def _describe(
    there: list[RankGroup], split: Split, forgotten: frozenset[RankGroup], key: str
) -> FirstDivergence:
    known = [(lane, at) for lane, at in split.places.items() if at in lane.entries]
    lane, place = known[0]
    before = lane.entries.get(place - 1)
    steps = [own.entries[at].step or _passes_before(own, at) for own, at in known]
    return FirstDivergence(
        there,
        place,
        key,
        previous=lane.path(before.call) if before else None,
        step=min(filter(None, steps), default=None),
        is_exact=split.is_exact,
        forgotten=forgotten,
    )


def _passes_before(lane: Lane, place: int) -> int | None:
    """Where no steps are counted, each pass through the busiest of the user's loops is one."""
    busiest, history = lane.index.busiest, lane.index.history(lane.key)
    if any(group.steps for group in lane.index.ledger.groups) or busiest not in lane.calls:
        return None
    if not busiest or not _is_in_a_loop(busiest) or place <= lane.end - len(history):
        return None
    return lane.made_before(place)[lane.identity(busiest)]


def _is_in_a_loop(call: Call) -> bool:
    return any(map(is_loop, call.site.path))


def _step_of(group: RankGroup) -> int | None:
    assert group.call
    lane = Lane(group.index, group.index.group_of(group.call).key)
    place = lane.end - len(group.later)
    entry = lane.entries.get(place)
    return (entry.step or _passes_before(lane, place)) if entry else None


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
        if len(calls) < len(groups):
            continue
        sizes = [group.index.size_at(communicator.key, number) for group in groups]
        if all(sizes) and len(set(sizes)) > 1:
            there = (_rewound(group, communicator.key, number) for group in groups)
            yield [replace(group, size=size) for group, size in zip(there, sizes, strict=True)]
        elif any(
            difference(calls[0], call) or (not all(sizes) and signature_difference(calls[0], call))
            for call in calls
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
    if any(divergences(groups)):
        return True
    first = find_first(groups)
    return bool(first.place) and not _is_awaited(first, groups)
