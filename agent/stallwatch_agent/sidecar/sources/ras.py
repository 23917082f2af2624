"""What NCCL's RAS knows of the whole job.

Each question goes round all of its processes, so only the nodes of the first and the last rank ask.
"""

import math
import os
import time

import msgspec

from stallwatch_agent.nccl import ras
from stallwatch_agent.process.tree import descendants
from stallwatch_agent.sidecar.sources import RankView, SourceOff
from stallwatch_agent.wire.evidence import SourceEvidence

_QUIET_S = 5.0
_FIRST_GAP_S, _LONGEST_GAP_S = 5.0, 60.0

_latest = SourceEvidence(), -math.inf


def observe(ranks: list[RankView]) -> SourceEvidence:
    global _latest
    # The plugin hears of a communicator only once all have joined it.
    for_all = os.environ.get("NCCL_RAS_ADDR", "")
    users = [each for each in ranks if each.ras_address or for_all]
    quiet_s = min((each.quiet_s for each in users), default=0.0)
    if quiet_s < _QUIET_S or not any(each.number in (0, each.world_size - 1) for each in users):
        raise SourceOff("it is not this node's turn to ask")
    found, asked_at = _latest
    age_s = time.monotonic() - asked_at
    if age_s > min(max(quiet_s / 4, _FIRST_GAP_S), _LONGEST_GAP_S, quiet_s):
        try:
            pids = {
                pid for each in ranks for pid in (each.own_pid, each.pid, *descendants(each.pid))
            }
            found = SourceEvidence(ras=ras.ask(users[0].ras_address or for_all, pids))
        except ras.NoAnswer as error:
            found = SourceEvidence(unseen=str(error)[:500])
        _latest, age_s = (found, time.monotonic()), 0.0
    return msgspec.structs.replace(found, age_s=age_s)
