"""Lines up the ranks' histories in one group, to find the first collective at which they part.

They agree in a place if each made there the same call for the same time. They part at the first
difference after their last agreement, so whatever they have come back from is passed over.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, permutations
from typing import NamedTuple

from stallwatch_agent.wire.ledger import Call, Group
from stallwatch_server.diagnosis.facts.ledger_index import (
    MESSAGES,
    LedgerIndex,
    difference,
    signature_difference,
)
from stallwatch_server.diagnosis.facts.paths import Path, PathKey, key_of, own_constructs

_MOST_LANES = 32
_REMEMBERED = 64
_TIMES_TO_A_HABIT = 2
_Identity = tuple[str, int | None, PathKey]


class Entry(NamedTuple):
    call: Call
    ordinal: int
    """1 for the first that this call made."""
    step: int | None


@dataclass(eq=False)
class Lane:
    """One rank's history in the group, as far as it is remembered."""

    index: LedgerIndex
    key: str
    prefix: PathKey = ()
    """Outer frames that only this rank runs under, as where it has started the others."""

    @cached_property
    def end(self) -> int:
        group = self.index.groups.get(self.key)
        return group.submitted or group.turns if group else 0

    @cached_property
    def calls(self) -> list[Call]:
        return [call for call in self.index.calls_in(self.key) if call.needs not in MESSAGES]

    @cached_property
    def entries(self) -> dict[int, Entry]:
        """By place: the latest collectives, and the first and the last of each call."""
        found = {call.last: Entry(call, _count(call), None) for call in self.calls}
        found |= {call.first: Entry(call, 1, call.first_step) for call in self.calls}
        history, since = self.index.history(self.key), Counter[int]()
        steps = self.index.groups[self.key].steps if history else ()
        for back, call in enumerate(reversed(history)):
            step = steps[-1 - back] if steps else 0
            found[self.end - back] = Entry(call, _count(call) - since[id(call)], step)
            since[id(call)] += 1
        return {place: entry for place, entry in found.items() if place > 0}

    def path(self, call: Call) -> Path:
        path, depth = self.index.path(call), len(self.prefix)
        return path[depth:] if depth and key_of(path[:depth]) == self.prefix else path

    @cached_property
    def _identities(self) -> dict[int, _Identity]:
        return {id(c): (c.op, c.peer, key_of(self.path(c))) for c in self.index.ledger.calls}

    def identity(self, call: Call) -> _Identity:
        return self._identities[id(call)]

    @cached_property
    def made(self) -> Counter[_Identity]:
        made = Counter[_Identity]()
        for call in self.calls:
            made[self.identity(call)] += _count(call)
        return made

    def made_before(self, place: int) -> Counter[_Identity]:
        """Count its calls before a place among the latest."""
        later = (self.entries.get(at) for at in range(place, self.end + 1))
        return self.made - Counter(self.identity(entry.call) for entry in later if entry)


def _count(call: Call) -> int:
    return call.turns or call.submitted


class Split(NamedTuple):
    places: dict[Lane, int]
    """Where each history goes its own way. That is one past its end if it made no more there."""
    is_exact: bool = True
    """False where the first difference is forgotten, and this is one that follows from it."""


class Lineup:
    def __init__(self, indexes: Iterable[LedgerIndex], group: Group) -> None:
        self.group = group
        self.lane_of: dict[LedgerIndex, Lane] = {}
        alike: dict[object, Lane] = {}
        for index in indexes:
            lane = Lane(index, group.key)
            own = index.groups.get(group.key)
            calls = tuple((c.op, c.peer, c.submitted, index.path_key(c)) for c in lane.calls)
            state = lane.end, own and own.recent, calls
            self.lane_of[index] = alike.setdefault(state, lane)
        self.lanes = list(alike.values())
        if len(self.lanes) <= _MOST_LANES:
            _find_prefixes(self.lanes)

    def split(self) -> Split | None:
        if not 1 < len(self.lanes) <= _MOST_LANES:
            return None
        if self.group.pairing == "order":
            return self._by_place()
        if any(lane.index.joins[self.group.key] or not lane.end for lane in self.lanes):
            return None  # After a join the counts differ by right.
        return self._after_last_completed() or self._by_place()

    @cached_property
    def _forgotten_until(self) -> int:
        return max(lane.end - len(lane.index.history(lane.key)) for lane in self.lanes)

    def _at(self, place: int) -> dict[Lane, Entry]:
        return {lane: lane.entries[place] for lane in self.lanes if place in lane.entries}

    def _by_place(self) -> Split | None:
        places = sorted({place for lane in self.lanes for place in lane.entries})
        # Nothing that follows a sure clash can be an agreement.
        clash = next((place for place in places if self._clashes(place)), None)
        agreed = 0
        for place in places:
            found = self._at(place)
            if place == clash:
                break
            if len(found) == len(self.lanes) and _agree(found):
                agreed = place
        later = [place for place in places if place > agreed]
        for place in later:
            found = self._at(place)
            reached = [lane for lane in self.lanes if lane.end >= place]
            is_whole = len(found) == len(self.lanes)
            if place > max(agreed + 1, self._forgotten_until):
                break  # The histories have differed since before they are remembered.
            if is_whole and clash and place < clash and not self._may_lead_to(place, clash):
                agreed += place == agreed + 1
                continue
            is_next = place == agreed + 1 and len(found) == len(reached)
            if (is_next or self._is_new(found)) and not (is_whole and _are_alike(found)):
                return self._split_at(place)
            agreed += is_next
        return self._after_drift([place for place in later if place > agreed])

    def _may_lead_to(self, place: int, clash: int) -> bool:
        """Tell whether calls that paired put a rank behind, or lie in a block of one rank's own."""
        clashing = {lane.identity(entry.call) for lane, entry in self._at(clash).items()}
        found = [(lane.identity(e.call), lane.path(e.call)) for lane, e in self._at(place).items()]
        if len({identity for identity, _ in found}) == 1:
            return False
        between = (self._at(at).items() for at in range(place, clash)[-_REMEMBERED:])
        return any(
            lane.identity(entry.call) in clashing for each in between for lane, entry in each
        ) or any(own_constructs(a, b) for (_, a), (_, b) in permutations(found, 2))

    def _clashes(self, place: int) -> bool:
        found = [lane.index.pairing_at(self.group.key, place) for lane in self.lanes]
        return any(a.clashes_with(b) for a, b in combinations(filter(None, found), 2))

    def _is_new(self, found: dict[Lane, Entry]) -> bool:
        """Tell whether a rank makes a call for the first time that another has never made."""
        firsts = [lane.identity(entry.call) for lane, entry in found.items() if entry.ordinal == 1]
        return any(each not in lane.made for each in firsts for lane in self.lanes)

    def _split_at(self, place: int, is_exact: bool = True) -> Split:
        return Split({lane: min(place, lane.end + 1) for lane in self.lanes}, is_exact)

    def _after_drift(self, places: list[int]) -> Split | None:
        """Find where ranks that have made the same calls so far make different ones."""
        oldest = self._forgotten_until
        differing = [at for at in places if at > oldest and not _are_alike(self._at(at))]
        for place in differing:
            counts = [lane.made_before(place) for lane in self.lanes]
            if all(each == counts[0] for each in counts):
                return self._split_at(place, is_exact=False)
        places = [*self._surplus_before(oldest + 1), *differing]
        return self._split_at(places[0], is_exact=False) if places else None

    def _surplus_before(self, place: int) -> list[int]:
        """Find the last place of the rarest call that some rank had made more often by then."""
        if any(lane.end < place for lane in self.lanes):
            return []
        counts = {lane: lane.made_before(place) for lane in self.lanes}
        surplus = [
            (_count(call), call.last)
            for lane, own in counts.items()
            for call in lane.calls
            if call.last < place and not self._has_twin(call.last)
            if any(
                other[lane.identity(call)] < own[lane.identity(call)] for other in counts.values()
            )
        ]
        return [min(surplus)[1]] if surplus else []

    def _has_twin(self, place: int) -> bool:
        found = self._at(place)
        return len(found) == len(self.lanes) and _are_alike(found)

    def _after_last_completed(self) -> Split | None:
        """By name, healthy ranks may take different numbers of turns. Line up what all finished."""
        done = [
            {
                (lane.identity(entry.call), entry.ordinal): place
                for place, entry in sorted(lane.entries.items())
                if not (entry.call.pending and entry.ordinal == _count(entry.call))
            }
            for lane in self.lanes
        ]
        common = [each for each in done[0] if all(each in other for other in done)]
        if not common:
            return None
        places = {lane: own[common[-1]] + 1 for lane, own in zip(self.lanes, done, strict=True)}
        found = {lane: lane.entries[at] for lane, at in places.items() if at in lane.entries}
        is_known = all(lane in found or at > lane.end for lane, at in places.items())
        differ = len(found) < len(places) or not _are_alike(found)
        return Split(places) if found and is_known and differ else None


def _agree(found: dict[Lane, Entry]) -> bool:
    return len({entry.ordinal for entry in found.values()}) == 1 and _are_alike(found)


def _are_alike(found: dict[Lane, Entry]) -> bool:
    return all(
        one.identity(a.call) == other.identity(b.call) or _are_twins(one, a, other, b)
        for (one, a), (other, b) in combinations(found.items(), 2)
    )


def _are_twins(one: Lane, a: Entry, other: Lane, b: Entry) -> bool:
    """Ranks may rightly have a line each for one collective, but then never use each other's."""
    if difference(a.call, b.call) or signature_difference(a.call, b.call):
        return False
    if a.call.first != b.call.first or a.ordinal != b.ordinal:
        return False
    if one.identity(a.call) in other.made or other.identity(b.call) in one.made:
        return False
    paths = one.path(a.call), other.path(b.call)
    is_even = _has_own_branch(*paths) == _has_own_branch(*paths[::-1])
    return is_even or a.ordinal > _TIMES_TO_A_HABIT


def _has_own_branch(path: Path, other: Path) -> bool:
    branches = (each for each in own_constructs(path, other) if each.block.kind != "for")
    return any(each.names_rank or (each.frame.user and not each.is_routine) for each in branches)


def _find_prefixes(lanes: list[Lane]) -> None:
    firsts = [lane.index.path(lane.entries[1].call) for lane in lanes if 1 in lane.entries]
    if len(firsts) < len(lanes) or len(set(map(key_of, firsts))) == 1:
        return
    shared = 0
    while all(len(path) > shared for path in firsts) and (
        len({key_of(path[-1 - shared :]) for path in firsts}) == 1
    ):
        shared += 1
    if shared and any(frame.user for frame in firsts[0][-shared:]):
        for lane, path in zip(lanes, firsts, strict=True):
            lane.prefix = key_of(path[:-shared])
