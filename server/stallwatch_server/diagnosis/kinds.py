"""The kinds of incident."""

from dataclasses import dataclass
from typing import Literal

FaultIn = Literal["code", "data", "machine", "unknown"]


@dataclass(frozen=True, slots=True)
class KindInfo:
    title: str
    fault_in: FaultIn
    may_be_the_machine: bool = False
    """Operators hear of it as well as the owner."""


def kinds() -> dict[str, KindInfo]:
    return {
        "uneven_batches": KindInfo("uneven batch counts", "data"),
        "imbalanced_shards": KindInfo("imbalanced shards", "data"),
        "duplicate_data": KindInfo("ranks read the same data", "data"),
        "step_drift": KindInfo("ranks are out of step", "code"),
        "straggler": KindInfo("a straggler", "unknown", True),
        "collective_mismatch": KindInfo("mismatched collectives", "code"),
        "rank_failed": KindInfo("a rank failed", "unknown"),
        "rank_stopped": KindInfo("a rank is stopped", "unknown"),
        "node_lost": KindInfo("a node is lost", "machine"),
        "startup_stall": KindInfo("a start-up fault", "unknown"),
        "transport_stall": KindInfo("collectives do not complete", "machine"),
        "input_stall": KindInfo("no input arrives", "unknown"),
        "blocked": KindInfo("a rank is blocked", "unknown"),
        "gil_contention": KindInfo("threads starve the training loop", "unknown"),
        "resource_leak": KindInfo("a resource leak", "unknown"),
        "exit_hang": KindInfo("it hangs on exit", "unknown"),
        "slow_phase": KindInfo("working, not stuck", "unknown"),
    }
