"""Finds the ranks that may be compared: those that run one loop, and meet in its collectives."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

from stallwatch_agent.wire.data import Data, Figure, Load, Loader, Outlier, SyncPattern, Timing
from stallwatch_server.diagnosis import profiles
from stallwatch_server.diagnosis.model import Job, Rank, numbers_of

Key = TypeVar("Key", bound=Hashable)

_QUORUM = 0.9


class RankData(NamedTuple):
    rank: Rank
    data: Data


class LoopRank(NamedTuple):
    """A rank in one loop. It has no rhythm if it has never completed a batch there."""

    rank: Rank
    loader: Loader
    rhythm: SyncPattern | None


@dataclass(frozen=True)
class Peers:
    """The ranks of a job that still advances, with what they have read."""

    job: Job

    @cached_property
    def members(self) -> list[RankData]:
        return [RankData(r, r.report.data) for r in self.job.ranks.values() if r.report.data]

    @cached_property
    def counted(self) -> list[RankData]:
        """None after an elastic reset, since the ranks then count from different starts."""
        return [] if any(each.rank.report.generation for each in self.members) else self.members

    @cached_property
    def loops(self) -> list[list[LoopRank]]:
        return _loops_of(self.counted, self.job.world_size)


def _loops_of(members: list[RankData], world_size: int) -> list[list[LoopRank]]:
    loops: defaultdict[tuple[str, tuple[str, ...], int, str], list[LoopRank]] = defaultdict(list)
    empty: defaultdict[tuple[str, tuple[str, ...], int], list[LoopRank]] = defaultdict(list)
    for rank, data in members:
        for loader in data.loaders:
            site = loader.site
            for rhythm in loader.rhythms:
                key = (site.where, site.path, loader.slot, rhythm.group)
                loops[key].append(LoopRank(rank, loader, rhythm))
            if not loader.rhythms and loader.passes and not loader.passes[0].batches:
                empty[site.where, site.path, loader.slot].append(LoopRank(rank, loader, None))
    for key, readers in loops.items():
        if readers[0].rhythm and readers[0].rhythm.size == world_size:
            readers += empty[key[:3]]
    return [readers for readers in loops.values() if len(readers) > 1]


def teams_of(
    members: list[RankData], world_size: int, figures_of: Callable[[Data], Load | Timing | None]
) -> list[list[RankData]]:
    """Group the ranks that are meant to do equal work.

    Where there are sub-groups, the whole world is no such team: its parts may differ on purpose.
    """
    teams: defaultdict[tuple[str, int, tuple[str, int]], list[RankData]] = defaultdict(list)
    for member in members:
        figures = figures_of(member.data)
        if figures is None or member.rank.report.stage != "running":
            continue
        span, groups = figures.span, figures.span.groups
        if len(groups) > 1:
            groups = tuple(group for group in groups if group[1] < world_size) or groups[:1]
        for group in groups:
            teams[span.where, span.role, group].append(member)
    heard: Counter[tuple[str, int]] = Counter()
    for (_, _, group), team in teams.items():
        heard[group] += len(team)
    # The median of the first few to report would say little.
    return [
        team
        for (_, _, group), team in teams.items()
        if len(team) > 1 and heard[group] >= _QUORUM * min(group[1], len(members))
    ]


def are_close(figures: list[Figure], factor: float) -> bool:
    """Tell quickly that no rank stays above any other by ``factor``."""
    lows, highs = [each.low for each in figures], [each.high for each in figures]
    return not figures or max(lows) <= factor * min(highs)


def grouped(pairs: Iterable[tuple[Key, Rank]]) -> dict[Key, tuple[int, ...]]:
    """Collect the numbers of the ranks that have each value."""
    groups: defaultdict[Key, list[int]] = defaultdict(list)
    for value, rank in pairs:
        groups[value].append(rank.number)
    return {value: tuple(sorted(numbers)) for value, numbers in groups.items()}


def commonest(counts: Iterable[int]) -> int:
    """Return the commonest count; in a tie, the largest."""
    tally = Counter(counts)
    return max(tally, key=lambda count: (tally[count], count))


def others(everyone: Iterable[Rank], suspects: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted(set(numbers_of(everyone)).difference(suspects)))


def overruns(readers: list[LoopRank]) -> Iterator[tuple[int, int]]:
    """Yield the epochs in which a rank went past another's last batch, and that batch."""
    shortest: dict[int, int] = {}
    furthest: dict[int, int] = {}
    for epoch, batches, exhausted in {
        (each.epoch, each.batches, each.exhausted)
        for reader in readers
        for each in reader.loader.passes
    }:
        furthest[epoch] = max(batches, furthest.get(epoch, 0))
        if exhausted:
            shortest[epoch] = min(batches, shortest.get(epoch, batches))
    return (item for item in sorted(shortest.items()) if furthest[item[0]] > item[1])


def name_batch(loader: Loader | None, rhythm: SyncPattern, slip: Outlier) -> str:
    """Name the batch whose collectives were left out or repeated."""
    place, epoch = slip.place - max(slip.gap - rhythm.gap, 0), slip.epoch
    if loader is None:
        return f"step {place:,}"
    if place < 1:
        before = next((each for each in loader.passes if each.epoch == epoch - 1), None)
        if before is None:
            return f"a batch at the end of epoch {epoch - 1}"
        place, epoch = place + before.batches, epoch - 1
    return f"batch {place:,} of epoch {epoch}"


def first_odd_batch(loader: Loader, other: Loader, but_the_latest: bool = False) -> str | None:
    """Name the first batch that had fewer collectives than usual on this rank alone."""
    theirs = {oddity for rhythm in other.rhythms for oddity in rhythm.oddities}
    for rhythm in loader.rhythms:
        for slip in rhythm.oddities:
            if but_the_latest and (slip.epoch, slip.place) == (loader.epoch, loader.batches):
                continue
            if slip not in theirs and (
                slip.gap > rhythm.gap or slip.operations < rhythm.operations
            ):
                return name_batch(loader, rhythm, slip)
    return None


def fix_of(name: str, rank: Rank) -> str:
    """Return the advice of the library that runs a rank's loop."""
    data = rank.report.data
    return profiles.fix(name, rank.report.framework, data.libraries if data else ())
