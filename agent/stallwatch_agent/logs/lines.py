"""Gives each line back to the rank that wrote it, and finds messages across wrapped lines."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from stallwatch_agent.logs.blocks import BLOCK
from stallwatch_agent.logs.pasting import undo_pasting

MAX_WRITERS = 1 << 15
"""Ranks that are followed at once."""
RANK = r"\d{1,6}"
"""Fits every rank that the report allows, and no number that it does not."""

_WRAPPED = 400
"""The longest stretch of a message that one pattern needs."""
_MAX_UNFINISHED = 256
# Open MPI's --tag-output and horovodrun; MPICH's -prepend-rank, which some of PyTorch's
# messages resemble.
_STREAM_TAG = re.compile(rf"\[(?:[\w@.-]{{1,64}},)?({RANK})\]<std(?:err|out)>:")
_HYDRA_TAG = re.compile(rf"(?<!Id from )\[({RANK})\](?: (?!is setting up|finished coll)|$)")
_TORCH_TAG = re.compile(rf"\[rank({RANK})\]:")
# srun --label; torchrun --tee.
_LABEL = re.compile(rf" *({RANK}): |\[default({RANK})\]:")
_NEW_RECORD = re.compile(
    r"Traceback \(|terminate called|\s*what\(\):|.{0,200}?\[[EWI](?:\d{3,4} [\d:.]+)? \w+\.cpp:"
)

Value = TypeVar("Value")
Writer = int | None


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    text: str
    """Without the tags, but with a SLURM label: that looks just like one of Horovod's entries."""
    rank: int | None
    """From a tag that gives the global rank."""
    label: int | None
    """From a launcher that numbers its tasks, which may be ranks or nodes."""
    is_tagged: bool = False
    """It bears PyTorch's tag itself, so it is no continuation."""

    @property
    def writer(self) -> Writer:
        return self.label if self.rank is None else self.rank


def remember(table: dict[Writer, Value], writer: Writer, value: Value) -> None:
    """Store a value, at the cost of the oldest where the table is full."""
    table[writer] = value
    if len(table) > MAX_WRITERS:
        del table[next(iter(table))]


class Untangler:
    """MPI launchers tag every write, so tags and other ranks' text turn up in mid-line."""

    def __init__(self) -> None:
        self._unfinished: dict[int, str] = {}
        self._rank: int | None = None
        self._label: int | None = None
        self._launcher_tags: set[int] = set()
        self._torch_tags: set[int] = set()

    @property
    def ranks_seen(self) -> set[int]:
        """``[1200] `` may also be a step or a pid, so such tags count only as a last resort."""
        tags = self._launcher_tags
        return self._torch_tags or {rank for rank in tags if rank < 2 * len(tags)}

    def split(self, block: str, first_line: int) -> Iterator[Line]:
        for number, physical in enumerate(undo_pasting(block).split("\n"), first_line):
            for text in physical.split("\r"):
                if text:
                    yield from self._untangle(text, number)

    def flush(self, number: int) -> Iterator[Line]:
        """Give up the lines that were never ended."""
        for rank, text in self._unfinished.items():
            yield from self._untag(text, number, rank)
        self._unfinished.clear()
        self._rank = self._label = None

    def _untangle(self, text: str, number: int) -> Iterator[Line]:
        if _HYDRA_TAG.match(text):
            parts = _HYDRA_TAG.split(text)
        elif "]<std" in text:
            parts = _STREAM_TAG.split(text)
        else:
            parts = [text]
        if len(parts) == 1:
            yield from self._untag(text, number, None)
            return
        for tag, piece in zip(parts[1::2], parts[2::2], strict=True):
            rank = int(tag)
            if len(self._launcher_tags) < MAX_WRITERS:
                self._launcher_tags.add(rank)
            joined = self._unfinished.pop(rank, "") + piece
            if len(joined) > BLOCK or len(self._unfinished) >= _MAX_UNFINISHED:
                yield from self._untag(joined, number, rank)
            else:
                self._unfinished[rank] = joined
        yield from self._untag(self._unfinished.pop(rank, ""), number, rank)

    def _untag(self, text: str, number: int, launched: int | None) -> Iterator[Line]:
        before, *tagged = _TORCH_TAG.split(text) if "[rank" in text else [text]
        label = _LABEL.match(before)
        # A line with no tag continues the one before: it was wrapped, or is part of one write.
        if launched is not None or label:
            self._rank, self._label = launched, int(label[1] or label[2]) if label else None
        elif _NEW_RECORD.match(before):
            self._rank = self._label = None
        # Before a tag stands a prefix, or the end of a line whose break was lost.
        if not tagged or (before.strip() and not label):
            yield Line(number, before, self._rank, self._label)
        for tag, piece in zip(tagged[::2], tagged[1::2], strict=True):
            self._rank = int(tag)
            if len(self._torch_tags) < MAX_WRITERS:
                self._torch_tags.add(self._rank)
            yield Line(number, piece, self._rank, None, is_tagged=True)


Handler = Callable[[re.Match[str], Line], None]


class Phrases:
    """Calls a handler for each phrase, in order, wherever a terminal or a mailer broke it.

    A space in a pattern stands for any amount of white space, including none. A pattern that
    starts with plain text is searched some thirty times faster than one that starts with a choice.
    """

    def __init__(self, handlers: Mapping[str, Handler]) -> None:
        self._handlers = [
            (re.compile(pattern.replace(" ", r"\s*+")), handler)
            for pattern, handler in handlers.items()
        ]
        self._tails: dict[Writer, str] = {}

    def read(self, line: Line) -> None:
        text = self._tails.get(line.writer, "").rstrip() + line.text.lstrip()
        found = [
            (match, handler)
            for pattern, handler in self._handlers
            if pattern.search(text)
            for match in pattern.finditer(text)
        ]
        end = 0
        for match, handler in sorted(found, key=lambda pair: pair[0].start()):
            if match.start() >= end:
                end = match.end()
                handler(match, line)
        remember(self._tails, line.writer, text[max(end, len(text) - _WRAPPED) :])

    def forget(self) -> None:
        self._tails.clear()
