"""Turns the frames that a rank stores into call paths, with the source around each line."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from stallwatch_agent.process.line_names import name_line
from stallwatch_agent.records.entries import FrameEntry
from stallwatch_agent.source.files import NotYet, SourceFiles, full_path
from stallwatch_agent.source.surroundings import Surroundings, Switch, surroundings, switches
from stallwatch_agent.wire.base import clip
from stallwatch_agent.wire.ledger import MAX_DEPTH, MAX_LINES, MAX_PATHS, MAX_SWITCHES, Line

_MOST_LIBRARIES = 4


class Paths:
    def __init__(self, files: SourceFiles) -> None:
        self.entries: dict[int, FrameEntry] = {}
        self._files = files
        self._lines: dict[int, Line] = {}
        self._switches: dict[str, list[Switch]] = {}

    def table(self, wanted: Iterable[int]) -> tuple[tuple[Line, ...], dict[int, tuple[int, ...]]]:
        """Return the lines, and the path of as many of these frames as a ledger has room for."""
        chains = {number: list(self._outwards(number)) for number in list(wanted)[:MAX_PATHS]}
        self._read({entry.key: entry for chain in chains.values() for entry in chain}.values())
        indexes: dict[Line, int] = {}
        by_frame: dict[int, int] = {}
        paths = {}
        for number, chain in chains.items():
            if chain and len(indexes) + len(chain) <= MAX_LINES:
                for entry in reversed(chain):
                    if entry.key not in by_frame:
                        line = self._lines.get(entry.key) or _line(entry, Surroundings())
                        by_frame[entry.key] = indexes.setdefault(line, len(indexes))
                paths[number] = tuple(by_frame[entry.key] for entry in reversed(chain))
        return tuple(indexes), paths

    def switches(self) -> tuple[tuple[str, Line], ...]:
        """List those in the user's files that ``table`` has read."""
        used = [line for line in self._lines.values() if line.user] if self._switches else []
        found = (
            (name, Line(file, at, "", True, *around))
            for file in sorted(self._switches)
            for name, at, around, reach in self._switches[file]
            if reach is None or any(line.file == file and line.number in reach for line in used)
        )
        return tuple(itertools.islice(found, MAX_SWITCHES))

    def libraries(self, number: int) -> tuple[str, ...]:
        """Name the first file of each package on a path, outermost first."""
        files: dict[str, str] = {}
        for entry in reversed(list(self._outwards(number))):
            if not entry.user:
                file = _file(entry)
                files.setdefault(file.partition("/")[0], file)
        return tuple(file for file in files.values() if "/" in file)[:_MOST_LIBRARIES]

    def forget_dropped(self) -> None:
        self._lines = {key: line for key, line in self._lines.items() if key in self.entries}

    def _outwards(self, number: int) -> Iterator[FrameEntry]:
        for _ in range(MAX_DEPTH):
            if (entry := self.entries.get(number)) is None:
                return
            yield entry
            number = entry.caller

    def _read(self, entries: Iterable[FrameEntry]) -> None:
        unread: defaultdict[tuple[str, bool], list[FrameEntry]] = defaultdict(list)
        for entry in entries:
            if entry.key not in self._lines:
                unread[full_path(entry.file, entry.folder), entry.user].append(entry)
        for (path, is_users), found in unread.items():
            try:
                source = self._files.kept(path) if is_users else self._files.read(path)
            except NotYet:
                return
            if is_users and (lines := switches(source)):
                self._switches[_file(found[0])] = lines
            for entry in sorted(found, key=lambda each: each.first):  # To parse a function once.
                around = surroundings(source, entry.function, entry.first, entry.line, is_users)
                self._lines[entry.key] = _line(entry, around)


def _file(entry: FrameEntry) -> str:
    return name_line(entry.file, 0, entry.folder).removesuffix(":0")


def _line(entry: FrameEntry, around: Surroundings) -> Line:
    return Line(_file(entry), entry.line, clip(entry.function), entry.user, *around)
