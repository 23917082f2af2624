"""What a saved log can show: which ranks the job had, and where they were."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from stallwatch_agent.wire.ledger import Site
from stallwatch_agent.wire.logs import LogReport, RankError
from stallwatch_agent.wire.report import RankReport
from stallwatch_server.diagnosis.facts.divergence import Divergence
from stallwatch_server.diagnosis.facts.ledger_index import LedgerIndex
from stallwatch_server.diagnosis.facts.rank_groups import RankGroup, uncounted_ledger
from stallwatch_server.diagnosis.hypothesis import Situation
from stallwatch_server.diagnosis.model import Node, Rank


@dataclass(frozen=True, kw_only=True)
class Absent(Situation):
    """Ranks that did not come to the collective that the others wait in."""

    sign: str
    """Follows their names."""


@dataclass(frozen=True, kw_only=True)
class Late(Situation):
    """Ranks that are awaited in a collective to which others have been seen to come late."""

    sign: str


@dataclass(frozen=True, kw_only=True)
class LoggedMismatch(Situation):
    """The log points to ranks in another collective, without showing where each stood."""

    sign: str


@dataclass(frozen=True, kw_only=True)
class LoggedExit(Situation):
    """Ranks that crashed with ``error``, or that were silent while others lost a peer."""

    error: RankError | None = None
    sign: str = ""
    """Where there is no error, what shows that they are gone."""


@dataclass(frozen=True, kw_only=True)
class JoinTimeout(Situation):
    joined: int
    size: int
    sign: str = ""


class Place(NamedTuple):
    ranks: tuple[int, ...]
    operation: str
    where: str | None
    trains: bool
    """It is in the exchange of gradients."""


def divergence_of(places: list[Place], framework: str) -> Divergence:
    """Make the same fact of a log's places as the wait graph makes of ledgers."""
    has_left_a_loop = len(places) == 2 and places[0].trains != places[1].trains
    node = Node("", "", 0.0)
    groups: list[RankGroup] = []
    for place in sorted(places, key=lambda place: (-len(place.ranks), not place.trains)):
        path = ("after ",) if has_left_a_loop and not place.trains else ()
        ledger = uncounted_ledger(0, place.operation, Site(where=place.where or "", path=path), "")
        reports = (
            RankReport(rank=n, world_size=1, pid=0, framework=framework) for n in place.ranks
        )
        ranks = [Rank(report, node) for report in reports]
        groups.append(RankGroup(ranks, LedgerIndex(ledger), ledger.calls[0], str(len(groups))))
    return Divergence(groups=groups, waiting=tuple(n for place in places for n in place.ranks))


@dataclass(frozen=True, slots=True)
class LoggedWorld:
    size: int
    exact: bool
    """Otherwise the size is the least that the log allows."""
    seen: frozenset[int]

    def without(self, ranks: Iterable[int]) -> tuple[int, ...]:
        excluded = set(ranks)
        return tuple(rank for rank in range(self.size) if rank not in excluded)


def least_world_size(log: LogReport) -> int:
    return max(_lower_bounds(log), default=0)


def _lower_bounds(log: LogReport) -> Iterator[int]:
    for warning in log.warnings:
        for listing in warning.listings:
            highest = listing.ranks[-1]
            # A stalled tensor has a rank that submitted it, and a rank that did not.
            yield max(highest + 1, len(listing.ranks) + 1)
    for failure in log.failures:
        yield from (error.rank + 1 for error in failure.errors if error.rank is not None)
        yield from (rank + 1 for rank in failure.accused)
        if failure.joined:
            yield failure.joined[1]


def world_of(log: LogReport, given_size: int | None) -> LoggedWorld:
    seen = frozenset(log.ranks_seen)
    if given_size is not None:
        return LoggedWorld(given_size, True, seen)
    least = max(least_world_size(log), log.least_world_size, max(seen, default=0) + 1)
    return LoggedWorld(least, False, seen)
