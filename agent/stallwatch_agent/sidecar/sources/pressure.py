"""Reads for what share of the last 10 s all of the node's tasks stalled on memory, and on I/O."""

import re

from stallwatch_agent.process import procfs
from stallwatch_agent.sidecar.sources import RankView, SourceOff
from stallwatch_agent.wire.evidence import Reading, SourceEvidence


def observe(ranks: list[RankView]) -> SourceEvidence:
    readings = []
    for resource in ("memory", "io"):
        percent = re.search(r"full avg10=([\d.]+)", procfs.read(f"/proc/pressure/{resource}"))
        if percent is None:
            raise SourceOff("the kernel keeps no pressure figures (boot with psi=1)")
        readings.append(Reading(resource, round(float(percent[1]) / 100, 4)))
    return SourceEvidence(readings=tuple(readings))
