"""Turns the places where a log, a dump or a stack shows ranks into the facts that ledgers give."""

from typing import NamedTuple

from msgspec.structs import replace

from stallwatch_agent.wire.ledger import Ledger, Line, Site
from stallwatch_agent.wire.process import Frame
from stallwatch_agent.wire.report import RankReport
from stallwatch_server.diagnosis.facts.divergence import Divergence
from stallwatch_server.diagnosis.facts.ledger_index import LedgerIndex
from stallwatch_server.diagnosis.facts.logged import LoggedMismatch
from stallwatch_server.diagnosis.facts.paths import Path, shared_frames, where
from stallwatch_server.diagnosis.facts.rank_groups import RankGroup, uncounted_ledger
from stallwatch_server.diagnosis.model import Node, Rank
from stallwatch_server.text.words import name_ranks, sentence


class Place(NamedTuple):
    ranks: tuple[int, ...]
    operation: str
    path: Path = ()
    """Empty where none was recorded."""
    trains: bool = False
    """It is in the exchange of gradients."""
    sequence: int | None = None
    size: str | None = None
    dtype: str | None = None

    @property
    def numbered(self) -> str:
        return self.operation if self.sequence is None else f"{self.operation} #{self.sequence}"

    @property
    def name(self) -> str:
        """``allreduce #884 of size 128``"""
        name = self.numbered + (f" of size {self.size}" if self.size else "")
        return f"{name} ({self.dtype})" if self.dtype else name


def path_of(stack: tuple[Frame, ...]) -> Path:
    places = ((frame, *frame.where.rpartition(":")[::2]) for frame in reversed(stack))
    return tuple(
        Line(file, int(line) if line.isdecimal() else 0, frame.function, frame.user)
        for frame, file, line in places
    )


def site_of(path: Path, loops_left: tuple[str, ...] = ()) -> Site:
    """Name the user's innermost line; for a program that is installed as a package, its own."""
    own = [frame for frame in path if frame.user]
    own = own or [frame for frame in path if not frame.file.startswith("torch/")]
    return Site(where=where(own[-1]) if own else "", path=loops_left)


def ledger_at(place: Place, world_size: int, name: str, loops_left: tuple[str, ...] = ()) -> Ledger:
    """Make the ledger of ranks that were seen in one call. Calls of equal ``name`` can pair."""
    ledger = uncounted_ledger(world_size, place.numbered, site_of(place.path, loops_left), name)
    call = replace(ledger.calls[0], path=0, shape=place.size, dtype=place.dtype)
    return replace(ledger, calls=(call,), lines=place.path, paths=(tuple(range(len(place.path))),))


def unwatched_ranks(numbers: tuple[int, ...], framework: str) -> list[Rank]:
    node = Node("", "", 0.0)
    reports = (RankReport(rank=n, world_size=1, pid=0, framework=framework) for n in numbers)
    return [Rank(report, node) for report in reports]


def divergence_of(places: list[Place], framework: str) -> Divergence | LoggedMismatch:
    places = sorted(places, key=lambda place: (-len(place.ranks), not place.trains))
    leaver = _past_the_training_loop(places)
    are_comparable = len({place.sequence for place in places}) == 1
    if not leaver and not (are_comparable and all(place.path for place in places)):
        return mismatch_without_paths(places)
    groups = []
    for place in places:
        ledger = ledger_at(place, 0, "", ("after ",) if place is leaver else ())
        ranks = unwatched_ranks(place.ranks, framework)
        groups.append(RankGroup(ranks, LedgerIndex(ledger), ledger.calls[0]))
    return Divergence(groups=groups, waiting=tuple(n for place in places for n in place.ranks))


def _past_the_training_loop(places: list[Place]) -> Place | None:
    """Of two sides, find one outside the gradients, unless its line comes before the other's."""
    if len(places) != 2 or places[0].trains == places[1].trains:
        return None
    other, training = sorted(places, key=lambda place: place.trains)
    if shared := shared_frames(training.path, other.path):
        last = len(shared) - 1
        # A library's own loop also evaluates and saves, and its lines' order says nothing.
        if not shared[last].user or other.path[last].number < training.path[last].number:
            return None
    return other


def mismatch_without_paths(places: list[Place]) -> LoggedMismatch:
    """Say what each side submitted. Without both paths, nothing shows why that differs."""
    usual, *rest = places = sorted(places, key=lambda place: -len(place.ranks))
    blamed = places if len(rest[0].ranks) == len(usual.ranks) else rest
    odd = rest[-1]
    sign = (
        f"{name_ranks(odd.ranks)} submitted {odd.name}, but {name_ranks(usual.ranks)} {usual.name}."
    )
    if odd.sequence != usual.sequence:
        sign += " The numbers differ, so they fell out of step before, or use different groups."
    elif odd.operation == usual.operation:
        what = "size" if odd.size != usual.size else "type"
        sign += (
            f" The {what} differs, and no call paths are recorded to compare: either one tensor "
            "differs between ranks, or these are two different calls."
        )
    ranks = tuple(sorted(rank for place in blamed for rank in place.ranks))
    return LoggedMismatch(ranks=ranks, sign=sentence(sign))
