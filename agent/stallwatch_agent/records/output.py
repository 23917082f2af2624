"""Reads what a rank has printed, and tells news from heartbeats and retries."""

import re
from collections.abc import Iterator

from stallwatch import _layout as layout
from stallwatch_agent.records.reader import RecordReader
from stallwatch_agent.wire.pause import EventKind

_ENTRY = re.compile(rf"(\d{{1,9}})([{layout.PRINTED}{layout.ANSWERED}])(.*)", re.DOTALL | re.ASCII)
_LONGEST_LINE = 512
_MOST_REMEMBERED = 4096
_LINE_END = re.compile(r"[\r\n]")
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CLOCKS = re.compile(
    r"""\d+:\d\d(:\d\d)?([.,]\d+)? | \d{4}[-/]\d\d[-/]\d\d | 0x[0-9a-f]+
    | (?<![\d.])\d{10}(\.\d+)?\b
    | (?<![\d.])\d+(\.\d+)?\ ?(m?s|secs?|seconds?|m|mins?|minutes?|h|hours?|[a-z]+/s)(?![a-z])
    | \b(elapsed|uptime|time|t)\W{1,3}\d+(\.\d+)?""",
    re.VERBOSE,
)
_BAR = re.compile(r"\d%\||\d/\d+ \[")
_RETRIES = re.compile(
    r"""\b(retry\w*|attempt|try(ing)?\ again|reconnect\w*|back(ing)?\ ?off|traceback
    |refused|timed\ out|unavailable|unreachable|failed\ to|could\ not)\b(?![=:]\ ?\d+\.\d)""",
    re.VERBOSE,
)
_WAITS = re.compile(r"\b(waiting|waited|still|heartbeat|alive|poll(ing)?|not ready)\b")
_FIRST_FAILURE = 400


class Output:
    """Follows the record's ring from now on."""

    def __init__(self, record: RecordReader) -> None:
        self._record = record
        self._read = record.count(layout.OUTPUT_LENGTH)
        self._unfinished: dict[int, str] = {}
        self._seen: set[str] = set()

    def news(self) -> Iterator[tuple[int, EventKind]]:
        """Yield what has happened since the last call, each with the id of its thread."""
        for thread, kind, text in self._entries():
            if kind == layout.ANSWERED:
                if text.isascii() and text.isdigit():
                    yield thread, "answer" if int(text) < _FIRST_FAILURE else "retry"
                continue
            *lines, rest = _LINE_END.split(self._unfinished.get(thread, "") + text)
            self._unfinished[thread] = rest[-_LONGEST_LINE:]
            yield from ((thread, self._classify(line)) for line in lines if line.strip())
        for table in (self._unfinished, self._seen):
            if len(table) > _MOST_REMEMBERED:
                table.clear()

    def _entries(self) -> Iterator[tuple[int, str, str]]:
        length = self._record.count(layout.OUTPUT_LENGTH)
        unread, self._read = min(length - self._read, layout.OUTPUT_BYTES), length
        if unread <= 0:
            return
        ring = self._record.snapshot[layout.OUTPUT * layout.WORD : layout.HEAD_BYTES]
        end = length % layout.OUTPUT_BYTES
        text = (ring[end:] + ring[:end])[-unread:].decode(errors="replace")
        for entry in filter(None, map(_ENTRY.match, text.split(layout.ENTRY)[1:])):
            yield int(entry[1]), entry[2], entry[3]

    def _classify(self, line: str) -> EventKind:
        """A line is new unless it differs from an earlier one only by the time that has passed."""
        line = _CLOCKS.sub("", _COLOUR.sub("", line).lower())
        is_bar = _BAR.search(line)
        if not is_bar and _RETRIES.search(line):
            return "retry"
        # What counts up in a line about waiting is only the rounds.
        essence = " ".join(
            re.findall(r"[^\W\d]+" if not is_bar and _WAITS.search(line) else r"\w+", line)
        )
        is_new = essence not in self._seen
        self._seen.add(essence)
        return "line" if is_new else "repeat"
