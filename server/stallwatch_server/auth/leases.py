"""Report tokens that are good only while their ``run`` keeps calling.

Launchers show the ranks' token on ssh's command line, and it cannot be replaced while they run.
So it names a lease, which only a secret that stays with ``run`` renews. Leases are not stored:
a server that has lost one hears of it again with the job's next poll.
"""

import re

from stallwatch_server.config.network import digest_of

LEASE_HEADER = "stallwatch-lease"
LEASE_PATTERN = "[0-9a-f]{32}"
_NAMED = re.compile(f"~({LEASE_PATTERN})")


def lease_name(secret: str) -> str:
    return digest_of(secret)[:32]


def under_lease(text: str, name: str | None) -> str:
    """Add a lease's name to the text of a token, whose signature or digest then covers it."""
    return f"{text}~{name}" if name else text


def lease_named_in(token: str) -> str | None:
    named = _NAMED.search(token)
    return named[1] if named else None
