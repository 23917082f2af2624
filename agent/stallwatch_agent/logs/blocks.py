"""From a stream of bytes, however it was saved, to blocks of clean lines."""

import codecs
import re
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import BinaryIO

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


def read_blocks(stream: BinaryIO, notes: set[str]) -> Iterator[str]:
    """Each block ends with a line, unless the line is longer than a block."""
    chunks: Iterator[bytes] = iter(partial(stream.read, BLOCK), b"")
    first = next(chunks, b"")
    if first.startswith(_GZIP):
        chunks = _gunzip(chain([first], chunks), notes)
        first = next(chunks, b"")
    for magic, unpacker in _OTHER_PACKING.items():
        if first.startswith(magic):
            raise PackedError(unpacker)
    rest = ""
    for text in codecs.iterdecode(chain([first], chunks), _encoding(first), "replace"):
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


def _gunzip(chunks: Iterator[bytes], notes: set[str]) -> Iterator[bytes]:
    """Unlike ``gzip.open``, gives all that precedes a cut: killed jobs leave such files."""
    unpacker = zlib.decompressobj(wbits=31)
    try:
        for chunk in chunks:
            while chunk:
                if unpacker.eof:
                    unpacker = zlib.decompressobj(wbits=31)
                if data := unpacker.decompress(chunk, BLOCK):
                    yield data
                chunk = unpacker.unused_data if unpacker.eof else unpacker.unconsumed_tail
        yield unpacker.flush()
        if unpacker.eof:
            return
    except zlib.error:
        pass
    notes.add("The gzip file is cut off or damaged: only the part before that was read.")


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # UTF-16 without a mark needs no guess: _clean drops its zero bytes.
    return "utf-8"


def _clean(text: str) -> str:
    text = text.replace("\0", "").replace("\ufeff", "").replace("\xa0", " ")
    if "\x1b" in text:
        text = _CONTROL.sub("", text)
    return _LINE_END.sub("\n", text) if "\r\n" in text else text
