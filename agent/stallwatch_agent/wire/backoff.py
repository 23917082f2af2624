"""How long a client waits before it asks a failing server again."""

import random

LONGEST_BACKOFF_S = 15.0
"""A server that comes back waits this long for its nodes before it takes any to be lost."""
_LONGEST_RETRY_AFTER_S = 300.0


def backoff_s(failures: int, retry_after_s: float = 0.0) -> float:
    """A pause that doubles from a second. It is random, so that nodes do not come all at once."""
    longest_s = min(2.0 ** min(failures - 1, 16), LONGEST_BACKOFF_S)
    asked_s = min(retry_after_s, _LONGEST_RETRY_AFTER_S) * random.uniform(1.0, 1.2)
    return max(longest_s * random.uniform(0.5, 1.0), asked_s)


def seconds_in_header(text: str | None) -> float:
    """The number in a header such as ``Retry-After``; 0 for anything but a plain one."""
    return float(text) if text and text.isascii() and text.isdigit() and len(text) < 10 else 0.0
