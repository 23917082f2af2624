"""Report tokens that are good only while their ``run`` keeps calling.

Launchers show the ranks' token on ssh's command line, and it cannot be replaced while they run.
So it names a lease, which only a secret that stays with ``run`` renews. Leases are not stored:
a server that has lost one hears of it again with the job's next poll.
"""

import re
from collections import OrderedDict

from stallwatch_server.config.network import digest_of

LEASE_HEADER = "stallwatch-lease"
LEASE_PATTERN = "[0-9a-f]{32}"
_NAMED = re.compile(f"~({LEASE_PATTERN})")
_KEPT = 100_000

Lease = tuple[str, str, str]
"""A job's owner, its id, and the name of the lease."""


def lease_name(secret: str) -> str:
    return digest_of(secret)[:32]


def under_lease(text: str, name: str | None) -> str:
    """``text`` becomes part of a token, whose signature or digest then covers the name."""
    return f"{text}~{name}" if name else text


def lease_named_in(token: str) -> str | None:
    named = _NAMED.search(token)
    return named[1] if named else None


class Leases:
    def __init__(self) -> None:
        self._renewed: OrderedDict[Lease, float] = OrderedDict()

    def renew(self, lease: Lease, now: float) -> None:
        self._renewed[lease] = now
        self._renewed.move_to_end(lease)
        if len(self._renewed) > _KEPT:
            self._renewed.popitem(last=False)

    def renewed_at(self, lease: Lease, otherwise: float) -> float:
        return self._renewed.get(lease, otherwise)
