"""torchrun starts no rank until it has met the other nodes, so that wait is its own."""

from __future__ import annotations

from stallwatch._guard import Hook
from stallwatch._record import record
from stallwatch._replacing import around, replace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HOOK = Hook("torchrun", None)


def _meeting(*_: object) -> bool:
    record.state(stage="joining")
    return True


def install(module: Any) -> None:
    watch = around(HOOK, _meeting, lambda *_: record.state(stage="starting"))
    replace(module.SimpleElasticAgent, "_rendezvous", watch)
