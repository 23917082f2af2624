"""Tells from a rank's stacks whether it sits in a collective, and on which call path."""

import ast
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from stallwatch_agent.process import procfs
from stallwatch_agent.source.files import NotYet, SourceFiles, full_path
from stallwatch_agent.source.surroundings import surroundings
from stallwatch_agent.source.syntax import enclosing, parse
from stallwatch_agent.wire.ledger import Ledger, Line
from stallwatch_agent.wire.process import Frame, Process, ThreadState
from stallwatch_server.diagnosis import profiles
from stallwatch_server.diagnosis.facts.log_places import Place, ledger_at, path_of
from stallwatch_server.diagnosis.facts.paths import (
    Construct,
    Path,
    key_of,
    own_constructs,
    shared_frames,
)
from stallwatch_server.diagnosis.facts.stacks import library_calls, main_thread

_POLLS_PER_S = 100
_MOST_POSITIONS_COMPARED = 32
_parse = lru_cache(maxsize=16)(parse)


class Position(NamedTuple):
    operation: str
    path: Path = ()


_UNSEEN = Position("an MPI call, probably")
"""For a rank with no stack to read, which only polls."""


def ledgers_of(positions: dict[int, Position], world_size: int) -> dict[int, Ledger]:
    """Write the ranks' positions as ledgers without counts, for the diagnosis to read."""
    distinct = list(dict.fromkeys(positions.values()))
    ledgers = {}
    for position in distinct:
        others = distinct[:_MOST_POSITIONS_COMPARED]
        left = (step for other in others if (step := _loop_left(position.path, other.path)))
        name = f"{position.operation} {key_of(position.path)}"
        place = Place((), position.operation, position.path)
        ledgers[position] = ledger_at(place, world_size, name, tuple(left))
    return {rank: ledgers[position] for rank, position in positions.items()}


def _loop_left(path: Path, other: Path) -> str | None:
    """Name a loop of the user's that the other is in, and that this path has passed."""
    depth = len(shared_frames(path, other)) - 1
    if depth < 0 or not path[depth].user or path[depth].number <= other[depth].number:
        return None
    loops = [each for each in own_constructs(other, path) if each.block.kind == "for"]
    if not loops or loops[0].depth != depth:
        return None
    # A rank in a branch of its own may be there alone, whatever the loop's length.
    if any(each.names_rank for each in own_constructs(path, other) if each.depth == depth):
        return None
    loop, frame = loops[0], other[depth]
    exits = (Construct(depth, frame, j.guard, j) for j in frame.jumps if j.loop == loop.block.line)
    return f"{'after' if all(each.is_routine for each in exits) else 'left'} {loop.where}"


def in_collective(process: Process) -> ThreadState | None:
    """Find the thread that waits in a collective; the main one, if several do."""
    threads = sorted(process.threads, key=lambda thread: not thread.main)
    return next(
        (thread for thread in threads if thread.stack and _operation(process, thread)), None
    )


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
    operation = _operation(process, main)
    return Position(operation, path_of(main.stack)) if operation else None


def with_source(position: Position, stack: tuple[Frame, ...], pid: int) -> Position:
    """Put a whole stack in place of the one that was cut to fit a report, and read its source."""
    path = path_of(stack)
    # How a rank was started, and where it is within the collective, parts nobody.
    start = next((depth for depth, frame in enumerate(path) if frame.user), 0)
    calls = (f"{frame.file}:{frame.function}" for frame in path)
    entered = (depth + 1 for depth, call in enumerate(calls) if profiles.shows("collective", call))
    path = path[start : next(entered, len(path))]
    return position._replace(path=tuple(_described(frame, pid) for frame in path))


def _described(frame: Line, pid: int) -> Line:
    if not frame.user:
        return frame
    around = surroundings(_source(pid, frame.file), frame.function, 0, frame.number, True)
    return replace(frame, source=around.source, blocks=around.blocks, jumps=around.jumps)


def _operation(process: Process, thread: ThreadState) -> str | None:
    calls = library_calls(thread)
    if named := [call for call in calls.splitlines() if profiles.shows("collective", call)]:
        return named[-1].rpartition(":")[2]
    has_group = any(profiles.shows("communicating_thread", each.name) for each in process.threads)
    if profiles.shows("backward", calls) and not process.working and has_group:
        return "the gradients' all_reduce"
    # mpi4py is compiled and leaves no frame, so only the source tells what the line calls.
    waits_elsewhere = thread.blocker is not None and thread.blocker.kind in ("socket", "stdin")
    if calls or waits_elsewhere or not thread.stack or not _has_loaded(process, "/mpi4py/"):
        return None
    for statement in _statements(process.pid, thread.stack[0])[-1:]:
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


def _statements(pid: int, frame: Frame) -> list[ast.AST]:
    """The statements around a frame's line, outermost first."""
    (line,) = path_of((frame,))
    tree = _parse(_source(pid, line.file))
    return [node for node, _ in enclosing(tree, line.number)] if tree else []


@lru_cache(maxsize=64)
def _source(pid: int, file: str) -> bytes:
    """Read a file as the rank sees it. The file's server may be hung."""
    try:
        return SourceFiles(pid).read(full_path(file, procfs.link(f"/proc/{pid}/cwd")))
    except NotYet:
        return b""
