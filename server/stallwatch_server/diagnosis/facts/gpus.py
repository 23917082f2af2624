"""Ties what the nodes know of their GPUs to the ranks on them, and says how grave each error is."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from stallwatch_agent.wire.hardware import Gpu, GpuError
from stallwatch_server.diagnosis.model import Job, Node, Rank
from stallwatch_server.diagnosis.policy.durations import ERROR_ENDS_S, ERROR_STOPS_S
from stallwatch_server.text.words import counted

Gravity = Literal["fatal", "damage", "own", "minor"]
"""After a ``fatal`` error the GPU must be reset. A job may outlive ``damage``. An ``own`` error is
usually caused by the program, and a ``minor`` one explains nothing by itself."""

_RESET = "reset the GPU with `nvidia-smi --gpu-reset`, or reboot the node"
_REBOOT = "reboot the node"
_REPLACE = "have the GPU replaced"
_FATAL_XIDS = {
    46: "it has stopped processing",
    48: "a double-bit memory error",
    62: "its microcontroller has halted",
    64: "a memory row could not be remapped",
    79: "it has fallen off the bus",
    95: "an uncontained memory error",
    109: "a context switch timed out",
    110: "a security fault",
    119: "its GSP firmware does not answer",
    120: "an error of its GSP firmware",
    140: "an unrecovered memory error",
    **dict.fromkeys((136, 143, 151, 155, 156, 158), ""),
}
_DAMAGE_XIDS = {74: "an NVLink error", 94: "a contained memory error"}
_OWN_XIDS = {13: "an exception in a kernel", 31: "an illegal address", 43: "a fault of the program"}
_ACTIONS: dict[int, tuple[str, Gravity, str]] = {
    1: ("a reset", "fatal", _RESET),
    2: ("a reboot", "fatal", _REBOOT),
    3: ("an end to its traffic with other GPUs", "damage", _RESET),
    4: ("a reset once its work is done", "damage", _RESET),
}


class Meaning(NamedTuple):
    what: str
    """Follows the GPU's name."""
    gravity: Gravity
    remedy: str = _RESET


def _xid(number: int) -> Meaning:
    tables: dict[Gravity, dict[int, str]] = {
        "fatal": _FATAL_XIDS,
        "damage": _DAMAGE_XIDS,
        "own": _OWN_XIDS,
    }
    gravity = next((name for name, table in tables.items() if number in table), None)
    words = tables[gravity][number] if gravity else ""
    what = f"had Xid {number}" + (f" ({words})" if words else "")
    return Meaning(what, gravity or "minor", {64: _REPLACE, 79: _REBOOT}.get(number, _RESET))


def _advice(action: int) -> Meaning:
    words, gravity, remedy = _ACTIONS.get(action, (f"recovery action {action}", "damage", _REBOOT))
    return Meaning(f"needs {words}, says its driver", gravity, remedy)


_MEANINGS: dict[str, Callable[[GpuError], Meaning]] = {
    "xid": lambda error: _xid(error.code),
    "advice": lambda error: _advice(error.code),
    "lost": lambda _: Meaning("is lost to its driver", "fatal", _REBOOT),
    "needs_reset": lambda _: Meaning("cannot be used until it is reset", "fatal"),
    "memory": lambda _: Meaning("had an uncorrectable memory error", "damage"),
    "remap_pending": lambda _: Meaning("has a bad memory row that a reset will remap", "damage"),
    "remap_failed": lambda _: Meaning("has a bad row that cannot be remapped", "damage", _REPLACE),
    "link_down": lambda error: Meaning(f"has lost NVLink {error.code}", "damage"),
    "link_errors": lambda error: Meaning(f"had {counted(error.count, 'NVLink error')}", "minor"),
}


def meaning_of(error: GpuError) -> Meaning:
    explain = _MEANINGS.get(error.kind)
    found = explain(error) if explain else Meaning(f"has an error ({error.kind})", "minor")
    # A job that got going on it has shown that it can still be used.
    return found._replace(gravity="damage") if error.was_there and error.kind == "advice" else found


def gpus_of(node: Node) -> tuple[Gpu, ...]:
    found = node.evidence.get("gpus")
    return found.gpus if found else ()


def name_gpu(gpu: Gpu, node: Node) -> str:
    return f"GPU {gpu.index} of {node.host}"


def ranks_on(job: Job, chosen: list[tuple[Node, Gpu]]) -> list[list[Rank]]:
    nodes = {node for node, _ in chosen}
    ranks = job.ranks.values() if nodes else ()
    by_pid = {(rank.node, rank.report.pid): rank for rank in ranks if rank.node in nodes}
    return [[by_pid[n, pid] for pid in gpu.pids if (n, pid) in by_pid] for n, gpu in chosen]


@dataclass(frozen=True)
class Trouble:
    """One error of a GPU that some of the job's ranks are on."""

    node: Node
    gpu: Gpu
    error: GpuError
    meaning: Meaning
    ranks: list[Rank]

    @property
    def is_timely(self) -> bool:
        """One of its ranks has hardly moved since, so this may be what has stopped it."""
        return self.error.kind == "lost" or any(
            not self.error.was_there
            and self.error.age_s - rank.report.quiet_s
            < (ERROR_STOPS_S if rank.report.stage in ("starting", "running") else ERROR_ENDS_S)
            for rank in self.ranks
        )


def find_troubles(job: Job) -> Iterator[Trouble]:
    ailing = [(node, gpu) for node in job.nodes for gpu in gpus_of(node) if gpu.errors]
    for (node, gpu), ranks in zip(ailing, ranks_on(job, ailing), strict=True):
        for error in sorted(gpu.errors, key=lambda each: each.kind != "xid") if ranks else ():
            yield Trouble(node, gpu, error, meaning_of(error), ranks)


@dataclass(frozen=True)
class Hardware:
    """Asks a rule what is wrong with the job's GPUs, whether or not the job stands still."""

    troubles: list[Trouble]
