"""Reads Horovod's stall warnings, in the wordings of every release since 0.9."""

import re
from dataclasses import dataclass, field
from datetime import datetime

from msgspec.structs import replace

from stallwatch_agent.logs.history import BoundedHistory
from stallwatch_agent.logs.lines import MAX_WRITERS, RANK, Line, Phrases
from stallwatch_agent.wire.base import clip
from stallwatch_agent.wire.logs import Listing, StallWarning, Wording

CUES = ("of ranks", "ing ranks:", "Stalled ", "ready ranks:", ": [allreduce.", ": [Horovod")

_PATIENCE = 200
"""Lines of other output that may come between two entries of a warning."""
_MAX_LISTINGS = 256
_MAX_TENSORS = 6
_MAX_ENTRY = 1 << 18
_MAX_NAMES = 4096
_CUT_OFF = "A Horovod stall warning is there, but its list of ranks is missing or cut off."

_TIME = r"(\d{4}-\d\d-\d\d) (\d\d:\d\d:\d\d)\. \d{1,9}: [WE] "
_RANK_ENTRY = re.compile(rf"(?<!\d)({RANK})(!?):\s*\[")
# Names may hold an index in brackets.
_NAMES = re.compile(r"((?:[^\[\]]++|\[[^\[\]]{0,64}\])*+)\]")
_TENSOR_ENTRY = re.compile(r"\[(ready|missing)\s*ranks:([\d,\s]*+)(\]|$)")
_WRAPPED_OPENING = re.compile(r"\[[a-z\s]{0,14}$")
_HOROVODS_OWN_NAME = re.compile(
    r"[^\[\]]{0,300}?(?:[Hh]orovod_?(?:[Aa]ll|[Bb]road)|\b(?:all(?:reduce|gather)|broadcast)\.\w)"
)
_LOG_HEADER = re.compile(r"\[[^\[\]]{0,200}\.cc:\d+\]")


@dataclass(slots=True)
class _Draft:
    start: Line
    by_rank: bool
    prefix: str
    """What the log puts before each line, reduced by ``_shape``."""
    time: datetime | None
    threshold_s: int | None
    last_line: int
    wording: Wording = "missing by rank"
    ranks_of: dict[tuple[str, ...], list[int]] = field(default_factory=dict)
    tensors_of: dict[tuple[int, ...], list[str]] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    listed: int = 0
    last_rank: int = -1
    unfinished: str = ""
    skipped: int = 0
    shutdown: bool = False


class HorovodReader:
    def __init__(self, notes: set[str]) -> None:
        self.history: BoundedHistory[StallWarning] = BoundedHistory()
        self._notes = notes
        self._draft: _Draft | None = None
        self._time: datetime | None = None
        self._previous_time: datetime | None = None
        self._threshold_s: int | None = None
        self._is_read = False
        """A phrase has dealt with the current line."""
        self._awaits_list = False
        self._phrases = Phrases(
            {
                rf"\[{_TIME}": self._on_time,
                r"remainder of ranks for more than (\d{1,9}) seconds": self._on_preamble,
                r"Missing ranks:": self._on_heading,
                r"Stalled (?:ranks|ops):": self._on_heading,
                r"\[(?:ready|missing) ranks:": self._on_tensor_entry,
            }
        )

    @property
    def in_message(self) -> bool:
        return self._draft is not None

    def read(self, line: Line) -> None:
        self._is_read = False
        self._phrases.read(line)
        if not self._is_read and not (self._draft and self._continue(self._draft, line)):
            self._read_without_heading(line)

    def pause(self) -> None:
        """Called where lines are skipped, and at the end."""
        self._close()
        self._phrases.forget()
        if self._awaits_list:
            self._notes.add(_CUT_OFF)

    def _on_time(self, match: re.Match[str], line: Line) -> None:
        try:
            self._time = datetime.fromisoformat(f"{match[1]} {match[2]}")
        except ValueError:
            self._time = None

    def _on_preamble(self, match: re.Match[str], line: Line) -> None:
        self._close()
        self._threshold_s, self._awaits_list = int(match[1]), True

    def _on_heading(self, match: re.Match[str], line: Line) -> None:
        draft = self._open(line, "ranks" in match[0], _before(match, line))
        self._is_read = True
        self._read_entries(draft, match.string[match.end() :].partition(match[0])[0], line, True)

    def _on_tensor_entry(self, match: re.Match[str], line: Line) -> None:
        if self._draft is None:
            text = line.text if _before(match, line).strip() else match.string
            self._is_read = True
            self._read_entries(self._open(line, by_rank=False), text, line, at_entry=True)

    def _read_without_heading(self, line: Line) -> None:
        """A list by rank is known by the warning before it, or by names that Horovod gives."""
        for entry in _RANK_ENTRY.finditer(line.text[:1024]):
            before = line.text[: entry.start()]
            follows = self._awaits_list and not (line.rank or before.strip())
            if follows or _HOROVODS_OWN_NAME.match(line.text, entry.end()):
                draft = self._open(line, True, before)
                self._read_entries(draft, line.text[entry.start() :], line, at_entry=True)
                return

    def _open(self, line: Line, by_rank: bool, prefix: str = "") -> _Draft:
        self._close()
        self._draft = draft = _Draft(
            start=line,
            by_rank=by_rank,
            prefix=_shape(prefix),
            time=self._time,
            threshold_s=self._threshold_s,
            last_line=line.number,
        )
        self._time, self._awaits_list = None, False
        return draft

    def _continue(self, draft: _Draft, line: Line) -> bool:
        draft.skipped += 1
        belongs = False
        if line.rank in (draft.start.rank, None):
            unfinished, draft.unfinished = draft.unfinished, ""
            belongs = (
                bool(unfinished)
                and self._read_entries(draft, unfinished + line.text.lstrip(), line, at_entry=True)
            ) or self._read_entries(draft, line.text, line, at_entry=False)
        if draft.skipped > _PATIENCE and draft is self._draft:
            self._close()
        return belongs

    def _read_entries(self, draft: _Draft, text: str, line: Line, at_entry: bool) -> bool:
        """Says whether the text holds an entry, or the start of one."""
        listed = draft.listed
        if draft.by_rank:
            self._read_ranks(draft, text, at_entry)
        elif (latest := self._read_tensors(draft, text, line)) is not draft:
            draft, listed = latest, 0
        if len(draft.unfinished) > _MAX_ENTRY:
            draft.unfinished = ""
        if draft.listed > listed:
            draft.skipped, draft.last_line = 0, line.number
        return draft.listed > listed or bool(draft.unfinished)

    def _read_ranks(self, draft: _Draft, text: str, at_entry: bool) -> None:
        """``2!: [name, name ...]``, which a script's own ``epoch 2: [...]`` must not pass for."""
        position = 0
        while entry := _RANK_ENTRY.search(text, position):
            before = text[position : entry.start()]
            if at_entry:
                expected = _shape(before) in ("", draft.prefix)
            else:
                expected = _shape(before) == draft.prefix or before.endswith(("/s]", "/it]"))
            expected |= _HOROVODS_OWN_NAME.match(text, entry.end()) is not None
            if not expected or int(entry[1]) <= draft.last_rank:
                return
            names = _NAMES.match(text, entry.end())
            if not names:
                draft.unfinished = text[entry.start() :]
                return
            if not re.search("[A-Za-z]", names[1]):
                return
            draft.last_rank = int(entry[1])
            draft.shutdown |= bool(entry[2])
            tensors = names[1].replace("...", ",...").split(",")[: _MAX_TENSORS + 1]
            if self._has_room(draft, 1):
                draft.ranks_of.setdefault(tuple(map(_name, tensors)), []).append(draft.last_rank)
            position, at_entry = names.end(), True

    def _read_tensors(self, draft: _Draft, text: str, line: Line) -> _Draft:
        """``name [missing ranks: 2, 3]``. A name that comes again begins the next warning."""
        position = 0
        for entry in _TENSOR_ENTRY.finditer(text):
            if not entry[3]:
                draft.unfinished = text[position:]
                return draft
            words = _LOG_HEADER.sub(" ", text[position : entry.start()]).split()
            numbers = "".join(entry[2].split()).split(",")
            ranks = tuple(sorted({int(n) for n in numbers if re.fullmatch(RANK, n)}))
            position = entry.end()
            name = _name(words[-1].lstrip(",") if words else "?")
            if name in draft.names:
                draft = self._open(line, by_rank=False)
            if len(draft.names) < _MAX_NAMES:
                draft.names.add(name)
            draft.wording = "ready by tensor" if entry[1] == "ready" else "missing by tensor"
            if ranks and self._has_room(draft, 0 if ranks in draft.tensors_of else len(ranks)):
                tensors = draft.tensors_of.setdefault(ranks, [])
                tensors.append(name)
                tensors.sort()
                del tensors[_MAX_TENSORS + 1 :]
                draft.listed += 1
        # The line may have been wrapped within the next name.
        rest = text[position:]
        if len(rest) < 1024 and (
            _WRAPPED_OPENING.search(rest) or len(rest.strip(", ").split()) == 1
        ):
            draft.unfinished = rest
        return draft

    def _has_room(self, draft: _Draft, ranks: int) -> bool:
        listings = len(draft.ranks_of) + len(draft.tensors_of)
        if listings < _MAX_LISTINGS and draft.listed + ranks <= 4 * MAX_WRITERS:
            draft.listed += ranks
            return True
        self._notes.add("A warning lists too many ranks or tensors: its end was not read.")
        return False

    def _close(self) -> None:
        draft, self._draft = self._draft, None
        if draft is None:
            return
        if not (listings := _listings(draft)):
            self._notes.add(_CUT_OFF)
            return
        warning = StallWarning(
            wording=draft.wording,
            listings=listings,
            line=draft.start.number,
            last_line=draft.last_line,
            time=str(draft.time) if draft.time else None,
            follows_s=self._follows(draft),
            threshold_s=draft.threshold_s,
            shutdown=draft.shutdown,
        )
        self._previous_time = draft.time
        last = self.history.items[-1] if self.history.items else None
        if last and last.listings == listings and warning.follows_s is not None:
            self.history.items[-1] = replace(
                last,
                last_line=warning.last_line,
                repeats=last.repeats + 1,
                span_s=last.span_s + warning.follows_s,
                shutdown=warning.shutdown,
            )
        else:
            self.history.append(warning)

    def _follows(self, draft: _Draft) -> float | None:
        """Horovod warns once an interval, so a longer silence means that the job had moved on."""
        if not self.history.items or self.history.items[-1].shutdown:
            return None
        interval = draft.threshold_s or 60
        if draft.time is None or self._previous_time is None:
            return draft.threshold_s or 0
        gap = (draft.time - self._previous_time).total_seconds()
        return gap if 0 <= gap <= 1.5 * interval + 1 else None


def _before(match: re.Match[str], line: Line) -> str:
    """Return what precedes a phrase on the line in which it ends."""
    return line.text[: max(match.start() - (len(match.string) - len(line.text)), 0)]


def _listings(draft: _Draft) -> tuple[Listing, ...]:
    pairs = [(tuple(ranks), names) for names, ranks in draft.ranks_of.items()]
    pairs += [(ranks, tuple(names)) for ranks, names in draft.tensors_of.items()]
    return tuple(
        Listing(ranks=ranks, tensors=names[:_MAX_TENSORS], cut=len(names) > _MAX_TENSORS)
        for ranks, names in sorted(pairs)
    )


def _name(text: str) -> str:
    """Without white space, so that a name reads the same wherever it was wrapped."""
    return clip("".join(text.split()))


def _shape(prefix: str) -> str:
    """Equal for two prefixes that differ only in their time."""
    return re.sub(r"\d+", "0", "".join(prefix.split()))
