"""Which ranks a job had, as far as its log or its user says."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from stallwatch_agent.wire.logs import LogReport


@dataclass(frozen=True, slots=True)
class World:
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


def world_of(log: LogReport, given_size: int | None) -> World:
    seen = frozenset(log.ranks_seen)
    if given_size is not None:
        return World(given_size, True, seen)
    least = max(least_world_size(log), log.least_world_size, max(seen, default=0) + 1)
    return World(least, False, seen)
