"""Finds what Flight Recorder's dumps point to: a first difference, or ranks that are behind."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property

from stallwatch_agent.wire.dumps import Dump, DumpReport, GroupHistory, Operation, Position
from stallwatch_server.diagnosis.facts.blocking import NobodyMissing
from stallwatch_server.diagnosis.facts.divergence import Divergence
from stallwatch_server.diagnosis.facts.first_divergence import divergences
from stallwatch_server.diagnosis.facts.log_ledgers import LedgerWriter
from stallwatch_server.diagnosis.facts.log_places import (
    Place,
    mismatch_without_paths,
    path_of,
    site_of,
)
from stallwatch_server.diagnosis.facts.logged import Absent
from stallwatch_server.diagnosis.facts.rank_groups import RankGroup
from stallwatch_server.diagnosis.hypothesis import Situation
from stallwatch_server.diagnosis.model import Evidence
from stallwatch_server.text.words import name_ranks

_DEFAULT_GROUP = "0"
_MOST_LINES = 8
_SPARSEST = 8
"""How many numbers a history may span for each entry. In old releases messages take some."""
_UNRECORDED = Operation(name="an operation that was not recorded")


def least_world_size_of(report: DumpReport) -> int:
    members = {group.members for dump in report.dumps for group in dump.groups.values()}
    ranks = [dump.rank for dump in report.dumps] + [max(each, default=0) for each in members]
    return max([*ranks, *report.unreadable], default=0) + 1


class DumpedJob:
    def __init__(self, report: DumpReport, world_size: int) -> None:
        self.dumps = {dump.rank: dump for dump in report.dumps}
        self.unreadable, self.world_size = report.unreadable, world_size
        self.positions = {
            dump.rank: dump.position
            for dump in report.dumps
            if dump.position and dump.position.state != "completed"
        }
        self.without_dump = tuple(sorted(set(range(world_size)) - {*self.dumps, *self.unreadable}))
        self._users: dict[str, list[Dump]] = defaultdict(list)
        for dump in report.dumps:
            for name in dump.groups:
                self._users[name].append(dump)

    def situation(self) -> Situation | None:
        """Return ``None`` where the dumps show nothing amiss."""
        found = self._difference() or self._behind() or self._unfinished()
        return found and replace(found, waiting=tuple(self._waiting))

    def _members(self, group: str) -> tuple[int, ...]:
        """Gloo's dumps do not list a group's members, so those that have used it stand in."""
        if group == _DEFAULT_GROUP:
            return tuple(range(self.world_size))
        users = self._users[group]
        listed = (dump.groups[group].members for dump in users)
        return next(filter(None, listed), tuple(dump.rank for dump in users))

    @cached_property
    def _awaited(self) -> dict[int, tuple[int, ...]]:
        """For each rank, those whose dumps show that they have not submitted what it is in."""
        by_collective: dict[tuple[str, int], tuple[int, ...]] = {}
        awaited = {}
        for rank, at in self.positions.items():
            if at.operation.peer is not None:
                awaited[rank] = self._unmatched_peer(rank, at)
                continue
            if (at.group, at.sequence) not in by_collective:
                members = filter(self.dumps.__contains__, self._members(at.group))
                by_collective[at.group, at.sequence] = tuple(
                    member for member in members if _is_before(self.dumps[member], at)
                )
            awaited[rank] = by_collective[at.group, at.sequence]
        return awaited

    def _peer(self, group: str, operation: Operation) -> int | None:
        members = self._members(group)
        is_known = operation.peer is not None and operation.peer < len(members)
        return members[operation.peer or 0] if is_known else None

    def _unmatched_peer(self, rank: int, at: Position) -> tuple[int, ...]:
        peer = self._peer(at.group, at.operation)
        if peer is None or peer not in self.dumps:
            return ()
        theirs = self.positions.get(peer)
        if theirs and self._peer(theirs.group, theirs.operation) == rank:
            return () if theirs.operation.name != at.operation.name else (peer,)
        return (peer,)

    @cached_property
    def _waiting(self) -> list[int]:
        return [r for r, at in self.positions.items() if at.state == "pending" or self._awaited[r]]

    @cached_property
    def _windows(self) -> dict[str, tuple[int, frozenset[int]]]:
        """For each group, the number from which all histories go on, and those that some lack."""
        found = {}
        for name, users in self._users.items():
            histories = [h for dump in users if (h := dump.groups[name]).collectives]
            starts = (
                max(min(h.collectives), h.last - _SPARSEST * len(h.collectives)) for h in histories
            )
            start = max(starts, default=1)
            spans = ((h, range(start, h.last + 1)) for h in histories)
            found[name] = (
                start,
                frozenset(n for h, span in spans for n in span if n not in h.collectives),
            )
        return found

    def _history(self, name: str, own: GroupHistory) -> tuple[Operation, ...]:
        start, gaps = self._windows[name]
        numbers = range(start, own.last + 1) if own.collectives else ()
        return tuple(_UNRECORDED if n in gaps else own.collectives[n] for n in numbers)

    @cached_property
    def _groups(self) -> list[RankGroup]:
        """Write each history as a ledger. Ranks that did the same share one."""
        alike: dict[object, tuple[LedgerWriter, list[int]]] = {}
        for rank, dump in self.dumps.items():
            histories = {n: (own.last, self._history(n, own)) for n, own in dump.groups.items()}
            if (at := dump.position) is None:
                continue
            peer = self._peer(at.group, at.operation)
            key = tuple(sorted(histories.items())), at.group, at.operation, peer
            if key not in alike:
                writer = LedgerWriter()
                for name, (last, history) in histories.items():
                    writer.add(name, _label(dump, name), self._members(name), last, history)
                writer.stand_at(at, peer)
                alike[key] = writer, []
            alike[key][1].append(rank)
        return [writer.rank_group(tuple(ranks)) for writer, ranks in alike.values()]

    def _difference(self) -> Situation | None:
        if len(self._groups) < 2:
            return None
        found = Divergence(groups=self._groups)
        first = found.parting.first
        # The lineup also sets a rank that is only behind against those that went further.
        there = [
            g for g in first.groups if g.call and g.index.group_of(g.call).key == first.communicator
        ]
        if len(self._places(there)) < 2:
            there = next(divergences(self._groups), [])
        if not there:
            awaited = {rank for ranks in self._awaited.values() for rank in ranks}
            if not awaited or not all(self._awaited.get(rank) for rank in awaited):
                return None
            there = self._groups  # They wait for one another, in different groups.
        places = self._places(there)
        if len(places) > 1 and not all(place.path for place in places):
            sides = tuple(
                Evidence(place.ranks, f"submitted {place.name}", site_of(place.path).where or None)
                for place in places
            )
            return replace(mismatch_without_paths(places), evidence=sides[:_MOST_LINES])
        numbers = {place.sequence for place in places}
        if there is self._groups or len(numbers) > 1:
            return found
        what = f"the first difference is in collective #{places[0].sequence}"
        return replace(found, evidence=(Evidence((), what),))

    def _places(self, groups: list[RankGroup]) -> list[Place]:
        alike: dict[Place, list[int]] = defaultdict(list)
        for group in groups:
            call = group.call
            assert call
            key = group.index.group_of(call).key
            sequence = group.index.groups[key].submitted - len(group.later)
            place = Place((), call.op, group.frames, False, sequence, call.shape, call.dtype)
            alike[place] += group.numbers
        return [place._replace(ranks=tuple(sorted(ranks))) for place, ranks in alike.items()]

    def _behind(self) -> Situation | None:
        awaited = {rank for ranks in self._awaited.values() for rank in ranks}
        if not (ranks := tuple(sorted(awaited.difference(self._waiting)))):
            return None
        first = next(r for r, missed in self._awaited.items() if ranks[0] in missed)
        sign = f"never enqueued {self._name(first, self.positions[first])}, which others wait in"
        return Absent(ranks=ranks, sign=sign, evidence=self._standings())

    def _unfinished(self) -> Situation | None:
        """Explain dumps that agree. A missing one is weak evidence: it may be on another node."""
        roots = [at for rank, at in self.positions.items() if not self._awaited[rank]]
        members = {rank for group in {at.group for at in roots} for rank in self._members(group)}
        missing = tuple(rank for rank in self.without_dump if rank in members)
        if missing and len(missing) < len(members) - len(missing) + (len(members) == 2):
            sign = "left no dump, while the others' dumps agree. That is weak evidence: a file may "
            return Absent(ranks=missing, sign=sign + "lie elsewhere", evidence=self._standings())
        if not any(at.state == "pending" for at in roots):
            return None
        unheard = [*missing, *self.unreadable]
        unseen = (
            f"The dumps agree, and nothing completes. There is none of {name_ranks(unheard)}.",
            "gather the dumps of all nodes in one folder.",
        )
        return NobodyMissing(unseen=unseen if unheard else None, evidence=self._standings())

    def _name(self, rank: int, at: Position) -> str:
        name = at.operation.name
        if (peer := self._peer(at.group, at.operation)) is not None:
            return f"{name} {'to' if name == 'send' else 'from'} rank {peer}"
        on = "" if at.group == _DEFAULT_GROUP else f" on {_label(self.dumps[rank], at.group)}"
        return f"{name} #{at.sequence}{on}"

    def _standings(self) -> tuple[Evidence, ...]:
        alike: dict[tuple[str, str | None], list[int]] = defaultdict(list)
        waiting = set(self._waiting)
        for rank, dump in self.dumps.items():
            if at := dump.position:
                verb = "waited in" if rank in waiting else "last enqueued"
                site = site_of(path_of(at.operation.stack))
                alike[f"{verb} {self._name(rank, at)}", site.where or None].append(rank)
            else:
                alike["recorded no collective", None].append(rank)
        lines = sorted(alike.items(), key=lambda line: (line[1][0] in waiting, len(line[1])))
        shown = [Evidence(tuple(ranks), *line) for line, ranks in lines[:_MOST_LINES]]
        return (*shown, *([Evidence(self.without_dump, "no dump")] if self.without_dump else []))


def _is_before(dump: Dump, at: Position) -> bool:
    history = dump.groups.get(at.group)
    if history is None or not history.last:
        return dump.is_whole or (at.group == _DEFAULT_GROUP and history is not None)
    return history.last < at.sequence


def _label(dump: Dump, group: str) -> str:
    if group == _DEFAULT_GROUP:
        return "world"
    description = dump.groups[group].description
    return f"group {group[:16]}" if description in ("", "undefined") else description
