"""Undoes what a chat, an issue tracker or a log shipper does to text."""

import html
import re

_ENTITY = re.compile(r"&(?:lt|gt|quot|amp|nbsp|#\d{2,3});")
_DOCKER_RECORD = re.compile(r'^\{"log": ?"|(?:\\n)?", ?"stream": ?"std.{0,99}$', re.MULTILINE)
_QUOTE_MARKS = re.compile(r"^[ \t]{0,8}(?:> ?){1,8}", re.MULTILINE)
_ESCAPED_BREAK = re.compile(r"\\{1,2}[nr]|#01[25]|<br ?/?>")
_ESCAPED_ASCII = re.compile(r"\\u00([2-7][0-9a-fA-F])")
_MARKUP = re.compile(
    r"`|\*\*|\\(?=[][_<>*#()!\"/])"
    # A colour code whose escape character was spelled out or lost.
    r"|(?:\^\[|\\x1[bB]|\\033|\\u001[bB]|\\e|#033|␛)?\[\d{1,2}(?:;\d{1,3}){0,8}m"
)


def undo_pasting(text: str) -> str:
    """Escaped line breaks become carriage returns, which end a line without being counted."""
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]).strip("\n") or " ", text)
    text = _ESCAPED_ASCII.sub(lambda code: chr(int(code[1], 16)), _DOCKER_RECORD.sub("", text))
    return _MARKUP.sub("", _ESCAPED_BREAK.sub("\r", _QUOTE_MARKS.sub("", text)))
