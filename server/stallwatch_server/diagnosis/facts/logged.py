"""What a saved log can show: which ranks the job had, and where they were."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from stallwatch_agent.wire.logs import LogReport, RankError
from stallwatch_server.diagnosis.hypothesis import Situation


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
    """Start-up timed out. ``ranks`` are those that had not joined, if the log says."""

    sign: str


@dataclass(frozen=True, slots=True)
class LoggedWorld:
    size: int
    exact: bool
    """Otherwise the size is the least that the log allows."""
    seen: frozenset[int]
    hides_repeats: bool = False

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
        for accusation in failure.accusations:
            yield max(accusation.ranks, default=0) + 1
            yield accusation.arrived[1] if accusation.arrived else 0


def world_of(log: LogReport, given_size: int | None) -> LoggedWorld:
    seen = frozenset(log.ranks_seen)
    if given_size is not None:
        return LoggedWorld(given_size, True, seen, log.hides_repeats)
    least = max(least_world_size(log), log.least_world_size, max(seen, default=0) + 1)
    return LoggedWorld(least, False, seen, log.hides_repeats)
