"""A job's distinct ledgers, each decoded and held once however many nodes report it."""

from collections.abc import Iterable
from dataclasses import dataclass

import msgspec

from stallwatch_agent.wire.ledger import Ledger

_decode = msgspec.json.Decoder(Ledger).decode


@dataclass(slots=True, eq=False)
class _Shared:
    encoded: bytes
    ledger: Ledger
    holders: int = 0


class LedgerPool:
    def __init__(self) -> None:
        self._shared: dict[bytes, _Shared] = {}
        self._held: dict[str, list[_Shared]] = {}
        self._size = 0

    def hold(self, node: str, ledgers: Iterable[msgspec.Raw]) -> list[Ledger]:
        """Replace a node's ledgers. Raises ``DecodeError`` with nothing changed."""
        encodings = list(map(bytes, ledgers))
        found = {one: self._shared.get(one) or _Shared(one, _decode(one)) for one in encodings}
        for shared in found.values():
            if not shared.holders:
                self._shared[shared.encoded] = shared
                self._size += len(shared.encoded)
            shared.holders += 1
        for shared in self._held.get(node, ()):
            shared.holders -= 1
            if not shared.holders:
                del self._shared[shared.encoded]
                self._size -= len(shared.encoded)
        self._held[node] = list(found.values())
        return [found[one].ledger for one in encodings]

    def size_without(self, node: str) -> int:
        """Count the encoded bytes that the other nodes hold."""
        own = (shared for shared in self._held.get(node, ()) if shared.holders == 1)
        return self._size - sum(len(shared.encoded) for shared in own)
