"""Tells from a rank's stack whether it sits in a collective, and where in the script."""

import ast
from functools import lru_cache
from typing import NamedTuple

from stallwatch_agent.process import procfs
from stallwatch_agent.source.files import NotYet, SourceFiles, full_path
from stallwatch_agent.source.syntax import LOOPS, enclosing, parse
from stallwatch_agent.wire.ledger import Ledger, Site
from stallwatch_agent.wire.process import Frame, Process
from stallwatch_server.diagnosis import profiles
from stallwatch_server.diagnosis.facts.rank_groups import uncounted_ledger
from stallwatch_server.diagnosis.facts.stacks import library_calls, line_of, main_thread

_POLLS_PER_S = 100
_parse = lru_cache(maxsize=16)(parse)


class Loop(NamedTuple):
    file: str
    first: int
    last: int


class Position(NamedTuple):
    operation: str
    where: str | None = None
    lines: tuple[tuple[str, int], ...] = ()
    """Each of the user's frames."""
    loops: frozenset[Loop] = frozenset()

    def is_past(self, loop: Loop) -> bool:
        after = any(file == loop.file and line > loop.last for file, line in self.lines)
        return after and loop not in self.loops


_UNSEEN = Position("an MPI call, probably")
"""For a rank with no stack to read, which only polls."""


def ledgers_of(positions: dict[int, Position], world_size: int) -> dict[int, Ledger]:
    """Write the ranks' positions as ledgers without counts, for the diagnosis to read."""
    loops = {loop for position in positions.values() for loop in position.loops}
    ledgers = {}
    for position in set(positions.values()):
        left = sorted(filter(position.is_past, loops), key=lambda loop: loop.last - loop.first)
        site = Site(where=position.where or "", path=tuple(f"after {f}:{at}" for f, at, _ in left))
        name = f"{position.operation} {position.lines}"
        ledgers[position] = uncounted_ledger(world_size, position.operation, site, name)
    return {rank: ledgers[position] for rank, position in positions.items()}


def is_moving(samples: list[Process]) -> bool:
    """Tell whether a rank was seen to get through a collective."""
    readable = [sample for sample in samples if main_thread(sample).stack]
    positions = {position_of(sample) for sample in readable}
    if len(positions) > 1 or positions <= {None}:
        return len(positions) > 1
    # At one line throughout, but going round a loop: it prints, or wakes from a sleeping wait.
    last, blocker = samples[-1], main_thread(samples[-1]).blocker
    sleeps = blocker is not None and blocker.kind == "lock" and not last.starved_s
    return last.written > 0 or (sleeps and all(main_thread(each).wakes for each in readable))


def position_of(process: Process) -> Position | None:
    main = main_thread(process)
    if not main.stack:
        polls = (main.working or main.wakes > _POLLS_PER_S) and process.wrote_s is None
        return _UNSEEN if polls and _has_loaded(process, "/libmpi") else None
    operation = _operation(process)
    if operation is None:
        return None
    frames = [frame for frame in main.stack if frame.user]
    loops = frozenset(
        Loop(_split(frame)[0], node.lineno, node.end_lineno or node.lineno)
        for frame in frames
        for node in _statements(process.pid, frame)
        if isinstance(node, LOOPS)
    )
    return Position(operation, line_of(main), tuple(map(_split, frames)), loops)


def _operation(process: Process) -> str | None:
    main = main_thread(process)
    calls = library_calls(main)
    if named := [call for call in calls.splitlines() if profiles.shows("collective", call)]:
        return named[-1].rpartition(":")[2]
    has_group = any(profiles.shows("communicating_thread", each.name) for each in process.threads)
    if profiles.shows("backward", calls) and not process.working and has_group:
        return "the gradients' all_reduce"
    # mpi4py is compiled and leaves no frame, so only the source tells what the line calls.
    waits_elsewhere = main.blocker is not None and main.blocker.kind in ("socket", "stdin")
    if calls or waits_elsewhere or not main.stack or not _has_loaded(process, "/mpi4py/"):
        return None
    for statement in _statements(process.pid, main.stack[0])[-1:]:
        for node in _own_expressions(statement):
            is_method = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
            name = getattr(getattr(node, "func", None), "attr", "")
            if is_method and profiles.shows("collective", f"mpi4py:{name}"):
                return name
    return None


def _own_expressions(statement: ast.AST) -> list[ast.AST]:
    """Of an ``if`` or a loop, only its head."""
    heads = (each for each in ast.iter_child_nodes(statement) if not isinstance(each, ast.stmt))
    return [node for head in heads for node in ast.walk(head)]


def _has_loaded(process: Process, library: str) -> bool:
    return library in procfs.read_mapped(process.pid, "maps")


def _split(frame: Frame) -> tuple[str, int]:
    file, _, line = frame.where.rpartition(":")
    return file, int(line) if line.isdigit() else 0


def _statements(pid: int, frame: Frame) -> list[ast.AST]:
    """The statements around a frame's line, outermost first. The file's server may be hung."""
    file, line = _split(frame)
    try:
        tree = _parse(SourceFiles(pid).read(full_path(file, procfs.link(f"/proc/{pid}/cwd"))))
    except NotYet:
        return []
    return [node for node, _ in enclosing(tree, line)] if tree else []
