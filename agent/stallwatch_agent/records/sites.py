"""Turns the positions that a rank stores into sites, with the loops and branches around them."""

from stallwatch._files import place
from stallwatch_agent.records.entries import SiteEntry
from stallwatch_agent.source.files import NotYet, SourceFiles, full_path
from stallwatch_agent.source.syntax import constructs
from stallwatch_agent.wire.base import MAX_TEXT, clip
from stallwatch_agent.wire.ledger import Site

NOWHERE = Site(where="")
_LONGEST_PATH = 64


class Sites:
    def __init__(self, files: SourceFiles) -> None:
        self.files = files
        self.entries: dict[int, SiteEntry] = {}
        self._known: dict[int, tuple[object, Site]] = {}
        self._first_seen: dict[object, Site] = {}

    def get(self, number: int) -> Site:
        if number not in self._known:
            entry = self.entries.get(number)
            if entry is None or not entry.frames:
                return NOWHERE
            try:
                around = [
                    constructs(self.files.blocks(full_path(filename, entry.folder)), line)
                    for filename, line in entry.frames
                ]
            except NotYet:
                return _site(entry, [[] for _ in entry.frames])
            # A line in a loop is one site, whoever calls that loop's function.
            in_loop = (n + 1 for n, each in enumerate(around) if "for" in dict(each))
            key = entry.frames[: min(next(in_loop, entry.depth), entry.depth)]
            self._known[number] = key, self._first_seen.setdefault(key, _site(entry, around))
        return self._known[number][1]

    def forget_dropped(self) -> None:
        self._known = {n: known for n, known in self._known.items() if n in self.entries}
        self._first_seen = dict(self._known.values())


def _site(entry: SiteEntry, around: list[list[tuple[str, int]]]) -> Site:
    path: list[str] = []
    for depth, ((filename, line), blocks) in enumerate(zip(entry.frames, around, strict=True)):
        steps = [*blocks, ("call", line)] if depth else blocks
        path[:0] = [f"{kind} {place(filename, first, entry.folder)}" for kind, first in steps]
    return Site(
        where=clip(place(*entry.frames[0], entry.folder), MAX_TEXT),
        function=clip(entry.function),
        path=tuple(clip(step, MAX_TEXT) for step in path[-_LONGEST_PATH:]),
    )
