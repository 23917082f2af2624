"""Hides secrets in an exception's text, which often quotes a command line, a URL or a key.

A secret is known by its value, by the name before it, or by its shape. In doubt it is hidden.
"""

from __future__ import annotations

import os
import re
import sys

_HIDDEN = "***"
_SHORTEST = 6
_LONGEST_TEXT = 2000
_NAME = (
    r"(?:token|secret|passw(?:or)?d|passphrase|(?<![a-z])pass|[_.-]pwd|credentials?"
    r"|auth(?:orization)?|signature|(?<![a-z])sig|(?:api|access|account|private|secret) ?key"
    r"|[_.-]key|dsn|webhook|cookie)(?![a-z])"
)
_QUOTE = r"\\?['\"]"
_QUOTED = r"""[bfru]{0,2}(?:'[^']*(?:'|$)|"[^"]*(?:"|$)|\\['"].*?(?:\\['"]|$))"""
_VALUE = rf"(?:{_QUOTED}|\([^)]*\)?|[^\s'\"&]+)"
_NEXT_WORD = rf"(?:[ =]|{_QUOTE}, (?=b?['\"]))"
"""Between two words of a command, whether that is shown as a line or as a list."""
_RANDOM = r"(?:[0-9a-f]{32,}|(?=(?:[A-Za-z]*\d+){3})(?=\w*[A-Z])(?=\w*[a-z])[A-Za-z0-9]{20,})"

# The first group of each is what stays.
_PATTERNS = (
    r"(-----BEGIN [A-Z ]*PRIVATE KEY-----)[\s\S]*",
    r"(://)(?:[^/\s:@]*:\S*|[^/\s]+)(?=@)",
    r"(?i)(https?://[^/\s]*hook[^/\s]*/|/(?:web)?hooks?/|/bot(?=\d+:))[^\s'\"]+",
    r"(url: /services/)\S+",  # How requests names a Slack hook that it could not reach.
    r"(?i)(\b(?:authorization|cookie)['\"]? ?[:=] ?)(?! *[bfru]{0,2}\\?['\"])[^\n'\"]+",
    r"(?i)(\b(?:bearer|basic) )[\w.~+/=-]{8,}",
    rf"(?i)({_NAME}[\w-]{{0,40}}(?:{_QUOTE}\]?)?\s*(?:=>|[:=])\s*){_VALUE}",
    rf"(?i)({_NAME}[\w-]{{0,40}}{_QUOTE}, |{_NAME}(?: is)? ){_QUOTED}",
    rf"(?i)(--[\w-]{{0,40}}?{_NAME}[\w-]{{0,40}} ){_VALUE}",
    r"(?i)(\bpassword (?:is )?)(?=\S*[^a-z\s.,:;])\S{6,}",
    rf"((?<![\w-])(?:-[uU]|--(?:proxy-)?user){_NEXT_WORD}?b?['\"]?[^\s:'\"]*:)[^\s'\"]+",
    rf"(\b(?:login|sshpass|mysql\w*)\b.{{0,200}}?(?<![\w-])-p{_NEXT_WORD}?){_VALUE}",
    r"()\b(?:hf_|sk-|gh[opsur]_|github_pat_|glpat-|xox[a-z]-|whsec_|AIza)(?=\S*[A-Z\d])[\w-]{16,}",
    r"()\b(?:A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,}\.[\w.-]+)",
    rf"((?<![\w/.\\])){_RANDOM}(?![\w/])",
    rf"(https?://[^\s'\"]{{0,200}}?[/=]){_RANDOM}[^\s'\"]*",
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
        if len(value) >= _SHORTEST and re.search(_NAME, name, re.IGNORECASE)
    }


def redact(text: str) -> str:
    """Hide the secrets in a text. A long one is cut at a space, so that no half of one is left."""
    for secret in sorted(_known_secrets(), key=len, reverse=True):
        text = text.replace(secret, _HIDDEN)
    if len(text) > _LONGEST_TEXT:
        text = text[:_LONGEST_TEXT].rpartition(" ")[0]
    for pattern in _PATTERNS:
        text = re.sub(pattern, rf"\g<1>{_HIDDEN}", text)
    return text
