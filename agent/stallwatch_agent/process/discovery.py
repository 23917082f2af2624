"""Finds the ranks of a job that nothing has watched, from the pids that a user gives."""

import os
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from stallwatch._launch import identify, number
from stallwatch_agent.process import procfs
from stallwatch_agent.process.guard import log_error
from stallwatch_agent.process.program import identify_program, is_shell
from stallwatch_agent.process.python_stacks import StacksUnavailable, take_stacks
from stallwatch_agent.process.tree import children

_LOCAL_SIZES = (
    "HOROVOD_LOCAL_SIZE",
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
)
_SPAWNER = "torch/multiprocessing/spawn.py:"


class NotInspectable(Exception):
    """A pid cannot be inspected. The text says why, and what to do instead."""


class FoundRank(NamedTuple):
    pid: int
    started: int
    rank: int
    world_size: int
    all_local: bool = False
    """It was found under a launcher that started every rank on this node."""


def find_ranks(pids: Sequence[int]) -> list[FoundRank]:
    """Find the ranks at or under the pids. Without any, each pid is one, in the order given."""
    ranks: dict[int, FoundRank] = {}
    plain = []
    for pid in dict.fromkeys(map(_check, pids)):
        found = _launched_under(_starter_of(pid)) or _spawned_under(pid)
        ranks.update((rank.pid, rank) for rank in found if rank.pid not in ranks)
        if not found:
            plain.append(pid)
    if not ranks:
        plain = [pid for pid in plain if not _descends_from(pid, plain)]
        return [_found(pid, at, len(plain)) for at, pid in enumerate(plain)]

    # A pattern given to pgrep also matches the ranks' workers, which inherit their environment.
    chosen = [rank for rank in ranks.values() if not _is_worker(rank, list(ranks.values()))]
    chosen.sort(key=lambda rank: rank.rank)
    for rank, other in pairwise(chosen):
        if rank.rank == other.rank or rank.world_size != other.world_size:
            raise NotInspectable(
                f"pid {rank.pid} is rank {rank.rank} of {rank.world_size} and pid {other.pid} is "
                f"rank {other.rank} of {other.world_size}, so they belong to different jobs. "
                "Inspect one job at a time."
            )
    return chosen


def is_same_process(rank: FoundRank) -> bool:
    stat = procfs.stat(rank.pid)
    return stat is not None and stat.started == rank.started


def _check(pid: int) -> int:
    """Return the process that a pid or a thread's id belongs to, or raise ``NotInspectable``."""
    status = procfs.fields(f"/proc/{pid}/status")
    if not status:
        raise NotInspectable(
            f"there is no process {pid} on this node. It may have ended, or run on another node "
            "or in another container."
        )
    name = status.get("Name", "")
    if status["State"].startswith("Z") and status.get("Threads") == "1":
        raise NotInspectable(
            f"process {pid} ({name}) has ended; its parent, pid {status['PPid']}, has yet to "
            "collect it. Inspect that one."
        )
    if status.get("Kthread") == "1":
        raise NotInspectable(f"pid {pid} ({name}) is a part of the kernel, not of a job.")
    if int(status["Tgid"]) == os.getpid():
        raise NotInspectable(f"pid {pid} is this very command: the job that had it has ended.")
    if os.geteuid() not in (0, int(status["Uid"].split()[0])):
        raise NotInspectable(
            f"process {pid} ({name}) belongs to another user. If it should be yours, your job has "
            "ended and its pid was reused; otherwise inspect it as that user, or with sudo."
        )
    return int(status["Tgid"])


def _descends_from(pid: int, ancestors: Sequence[int]) -> bool:
    stat = procfs.stat(pid)
    while stat is not None and stat.parent not in ancestors:
        stat = procfs.stat(stat.parent)
    return stat is not None


def _is_worker(found: FoundRank, ranks: list[FoundRank]) -> bool:
    return _descends_from(found.pid, [each.pid for each in ranks if each.rank == found.rank])


def _found(pid: int, rank: int, world_size: int, all_local: bool = False) -> FoundRank:
    stat = procfs.stat(pid)
    return FoundRank(pid, stat.started if stat else 0, rank, world_size, all_local)


def _environment(pid: int) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in procfs.read_mapped(pid, "environ").split("\0"))
    return {name: value for name, _, value in pairs}


def _launched_under(pid: int, inherited: object = None) -> list[FoundRank]:
    """Find ranks by their launcher's variables. The innermost counts, as torchrun under srun."""
    if started := _started_by(pid):
        return started
    environment = _environment(pid)
    identity = identify(environment)
    given = (identity, {name for name in environment if name.endswith("RANK")})
    inner = [
        rank
        for child in children(pid)
        if child != os.getpid()
        for rank in _launched_under(child, given if identity else inherited or ())
    ]
    if inner or identity is None or given == inherited:
        return inner
    local = any(number(environment, name) == identity[1] for name in _LOCAL_SIZES)
    return [_found(_past_wrappers(pid), *identity, all_local=local and inherited is not None)]


def _started_by(pid: int) -> list[FoundRank]:
    """Find a rank that has run its own script again for each other rank, as Lightning's does.

    It sets its own variables only after its start, so that ``/proc`` does not show them.
    """
    if not _is_python(pid) or (own := _local_rank(_environment(pid))):
        return []
    copies = {}
    for child in children(pid):
        environment = _environment(child)
        local = _local_rank(environment)
        if (
            local not in (None, own)
            and "WORLD_SIZE" in environment
            and _command(child) == _command(pid)
        ):
            copies[local or 0] = child, environment
    # One whose copies include the first rank only launches.
    if not copies or 0 in copies:
        return []
    environment = copies[max(copies)][1]
    size = number(environment, "WORLD_SIZE") or 0
    first = (number(environment, "NODE_RANK") or 0) * (max(copies) + 1)
    members = {0: pid} | {local: child for local, (child, _) in copies.items()}
    return [_found(each, first + at, size) for at, each in members.items() if first + at < size]


def _local_rank(environment: dict[str, str]) -> int | None:
    return number(environment, "LOCAL_RANK" if "LOCAL_RANK" in environment else "RANK")


def _starter_of(pid: int) -> int:
    stat = procfs.stat(pid)
    is_copy = stat is not None and any(rank.pid == pid for rank in _started_by(stat.parent))
    return stat.parent if stat and is_copy else pid


def _command(pid: int) -> str:
    stat = procfs.stat(pid)
    return identify_program(pid, stat.name).command if stat else ""


def _past_wrappers(pid: int) -> int:
    """Go from a rank's shell script, or its ``timeout`` or ``numactl``, down to its program."""
    line = [pid]
    while not _is_python(line[-1]) and len(line) < 8 and (below := children(line[-1])):
        line.append(next(filter(_is_python, below), below[0]))
        if not is_shell(line[-2]) and _is_busy_itself(line[-2]):
            return line[-2]
    return line[-1] if _is_python(line[-1]) else next((p for p in line if not is_shell(p)), pid)


def _is_python(pid: int) -> bool:
    stat = procfs.stat(pid)
    return stat is not None and identify_program(pid, stat.name).python


def _is_busy_itself(pid: int) -> bool:
    """Say whether it is more than a wrapper, which has one thread and has done next to nothing."""
    stat = procfs.stat(pid)
    return stat is not None and (stat.threads > 1 or stat.cpu_s > 0.1)


def _spawned_under(pid: int) -> list[FoundRank]:
    """Find the ranks of ``torch.multiprocessing.spawn``, which has no variables but an order."""
    pid = _past_wrappers(pid)
    spawned = [child for child in children(pid) if _in_spawner(child)] if _in_spawner(pid) else []
    return [_found(child, at, len(spawned)) for at, child in enumerate(spawned)]


def _in_spawner(pid: int) -> bool:
    if "/libtorch" not in procfs.read_mapped(pid, "maps"):
        return False
    try:
        main = take_stacks(pid).get(pid)
    except StacksUnavailable as error:
        log_error(__name__, "looking for torch.multiprocessing.spawn", error)
        return False
    return main is not None and any(frame.where.startswith(_SPAWNER) for frame in main.stack)
