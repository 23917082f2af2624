"""What the ports of the job's nodes have done since it came to stand still."""

from collections.abc import Iterable

from stallwatch_agent.wire.hardware import Port, Tally
from stallwatch_server.diagnosis.model import Node, Rank
from stallwatch_server.diagnosis.policy.durations import ERROR_STOPS_S
from stallwatch_server.text.words import counted

_FLOWING_BYTES_PER_S = 10_000_000
"""Retries on a broken way stay far below this."""


def ports_of(node: Node) -> tuple[Port, ...]:
    found = node.evidence.get("fabric")
    return found.ports if found else ()


def _is_timely(tally: Tally | None, still_s: float) -> bool:
    return tally is not None and tally.age_s < still_s + ERROR_STOPS_S


def fault_of(port: Port, still_s: float) -> str | None:
    """Say what has gone wrong with its own link. What the job has since run on with is no cause."""
    if port.flaps and _is_timely(port.flaps, still_s):
        return "is down" if port.is_down else f"went down {counted(port.flaps.count, 'time')}"
    if port.errors and _is_timely(port.errors, still_s):
        return f"has counted {counted(port.errors.count, 'error')} on its link"
    return None


def retries_of(port: Port, still_s: float) -> str | None:
    if port.retries and _is_timely(port.retries, still_s):
        return f"has had {counted(port.retries.count, 'packet')} dropped or unanswered"
    return None


def is_flowing(ranks: Iterable[Rank]) -> bool:
    """Tell whether data moves on all of their nodes. On some only, it may be another job's."""
    nodes = {rank.node for rank in ranks}
    rates = (sum(port.bytes_per_s or 0 for port in ports_of(node)) for node in nodes)
    return len(nodes) > 1 and min(rates) >= _FLOWING_BYTES_PER_S
