"""The health of the GPUs that the node's ranks are on."""

import functools

import msgspec

from stallwatch_agent.nvml.helper import Helper, Snapshot, has_driver
from stallwatch_agent.sidecar.sources import RankView, SourceOff
from stallwatch_agent.wire.evidence import MAX_DEVICES, SourceEvidence

EVERY_S = 0.5

_ties: dict[int, list[str]] = {}
"""The GPUs of each pid. They are kept, since a lost GPU and a dead rank no longer tell."""


@functools.cache
def _helper() -> Helper | None:
    """There is never a second one: it would only join the first in a driver that hangs."""
    return Helper() if has_driver() else None


def _gpus_of(rank: RankView, snapshot: Snapshot) -> list[str]:
    """Take the rank's word. Else go by its memory: many hold a little on the first GPU too."""
    if rank.gpu in snapshot.memory:
        return [rank.gpu]
    held = {uuid: pids[rank.pid] for uuid, pids in snapshot.memory.items() if rank.pid in pids}
    return [uuid for uuid, size in held.items() if 2 * size >= max(held.values())]


def observe(ranks: list[RankView]) -> SourceEvidence:
    global _ties
    if (helper := _helper()) is None:
        raise SourceOff("the node has no NVIDIA driver")
    snapshot = helper.latest()
    if snapshot.failure:
        raise SourceOff(snapshot.failure)
    _ties = {each.pid: _gpus_of(each, snapshot) or _ties.get(each.pid, []) for each in ranks}
    gpus = [
        msgspec.structs.replace(gpu, pids=pids)
        for gpu in snapshot.gpus
        if (pids := tuple(pid for pid, uuids in _ties.items() if gpu.uuid in uuids))
    ]
    return SourceEvidence(gpus=tuple(gpus[:MAX_DEVICES]), driver=snapshot.driver)
