"""An exception's text often quotes a command line, a URL or a key. Such values stay behind."""

from __future__ import annotations

import os
import re
import sys

_HIDDEN = "***"
_SHORTEST = 6
_SECRET_NAME = (
    r"(?:token|secret|passw(?:or)?d|passphrase|pass|credentials?|auth(?:orization)?|signature|sig"
    r"|(?:api|access|private)_?key|[_.-]key|dsn|webhook|cookie)(?![a-z])"
)
_QUOTED = (
    r"(?i)(://)[^/\s@]+(?=@)",
    r"(?i)(\b(?:bearer|basic) )[\w.~+/=-]{8,}",
    rf"(?i)({_SECRET_NAME}[\w-]*(?:=['\"]?|['\"]: ?['\"]))[^\s'\"&,]+",
    rf"(?i)(--[\w-]*?{_SECRET_NAME}[\w-]*(?: |['\"], ['\"]))[^\s'\"]+",
)


def _known_secrets() -> set[str]:
    named = list(os.environ.items())
    for word, following in zip(sys.argv, [*sys.argv[1:], ""]):
        name, equals, value = word.partition("=")
        if equals or word.startswith("-"):
            named.append((name, value if equals else following))
    return {
        value
        for name, value in named
        if len(value) >= _SHORTEST and re.search(_SECRET_NAME, name, re.IGNORECASE)
    }


def redact(text: str) -> str:
    for secret in sorted(_known_secrets(), key=len, reverse=True):
        text = text.replace(secret, _HIDDEN)
    for pattern in _QUOTED:
        text = re.sub(pattern, rf"\g<1>{_HIDDEN}", text)
    return text
