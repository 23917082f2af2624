"""The node's InfiniBand and RoCE ports. One that has never been up is not the job's concern."""

import functools

from stallwatch_agent import fabric
from stallwatch_agent.sidecar.sources import RankView, SourceOff
from stallwatch_agent.wire.evidence import MAX_DEVICES, SourceEvidence

EVERY_S = 5.0

_ports = functools.cache(fabric.find_ports)


def observe(ranks: list[RankView]) -> SourceEvidence:
    if not _ports():
        raise SourceOff("the node has no InfiniBand or RoCE adapter")
    found = [(reader.read(), reader.was_up) for reader in _ports()]
    return SourceEvidence(ports=tuple(port for port, was_up in found if was_up)[:MAX_DEVICES])
