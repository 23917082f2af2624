"""Turns a log, however it was saved, into blocks of clean lines."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from functools import partial
from io import BufferedReader

BLOCK = 1 << 15

_GZIP = b"\x1f\x8b"
_OTHER_PACKING = {
    **{b"BZh%d" % level: "bzcat" for level in range(1, 10)},
    b"\xfd7zXZ": "xzcat",
    b"\x28\xb5\x2f\xfd": "zstdcat",
    b"PK\x03\x04": "unzip -p",
}
_CONTROL = re.compile(r"\x1b(?:\[[0-?]{0,64}[ -/]?[@-~]|\][^\x07\x1b\n]{0,256}(?:\x07|\x1b\\))")
_LINE_END = re.compile(r"\r{1,4}\n")


class PackedError(Exception):
    """The log is in an archive format that another program must open."""

    def __init__(self, unpacker: str) -> None:
        self.unpacker = unpacker


def read_blocks(stream: BufferedReader, notes: set[str]) -> Iterator[str]:
    """Yield blocks of clean text. Each ends with a line, unless the line is longer than a block."""
    rest = ""
    # UTF-16 needs no guess: _clean drops its zero bytes.
    for text in codecs.iterdecode(_unpacked(stream, notes), "utf-8", "replace"):
        text = rest + text
        # A carriage return at the very end may be the first half of a CRLF.
        end = text.rfind("\n") + 1 or text.rstrip("\r").rfind("\r") + 1
        if not end and len(text) > BLOCK:
            end = len(text)
        text, rest = text[:end], text[end:]
        if text:
            yield _clean(text)
    if rest:
        yield _clean(rest + "\n")


def _unpacked(stream: BufferedReader, notes: set[str]) -> Iterator[bytes]:
    """Yield the bytes of a plain or gzipped log, up to any cut: killed jobs leave such files."""
    start = stream.peek(8)
    for magic, unpacker in _OTHER_PACKING.items():
        if start.startswith(magic):
            raise PackedError(unpacker)
    read = gzip.GzipFile(fileobj=stream).read1 if start.startswith(_GZIP) else stream.read
    try:
        yield from iter(partial(read, BLOCK), b"")
    except (EOFError, zlib.error, gzip.BadGzipFile):
        notes.add("The gzip file is cut off or damaged: only the part before that was read.")


def _clean(text: str) -> str:
    text = text.replace("\0", "").replace("\ufeff", "").replace("\ufffd", "").replace("\xa0", " ")
    if "\x1b" in text:
        text = _CONTROL.sub("", text)
    return _LINE_END.sub("\n", text) if "\r\n" in text else text
