"""horovod.tensorflow and horovod.keras: eager operations, and those that a graph holds."""

from __future__ import annotations

import sys
from itertools import chain
from time import monotonic_ns

from stallwatch import _names, _waits
from stallwatch._groups import describe
from stallwatch._guard import Hook, blind
from stallwatch._hooks import horovod
from stallwatch._hooks.tensorflow_graphs import unconverted
from stallwatch._record import record
from stallwatch._replacing import around, replace
from stallwatch._sites import site_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from stallwatch._groups import Call
    from stallwatch._replacing import Arguments, Options, Watch

    Entered = list[tuple[Call, list[int]]]
    """Each call, with the cells of its names."""

HOOK = Hook("horovod.tensorflow", "communication")

# Each of TensorFlow's operation types, with its generated function and the operation it makes.
_TYPES = {
    "HorovodAllreduce": ("horovod_allreduce", "allreduce"),
    "HorovodGroupedAllreduce": ("horovod_grouped_allreduce", "allreduce"),
    "HorovodAllgather": ("horovod_allgather", "allgather"),
    "HorovodGroupedAllgather": ("horovod_grouped_allgather", "allgather"),
    "HorovodBroadcast": ("horovod_broadcast", "broadcast"),
    "HorovodBroadcastInplace": ("horovod_broadcast_inplace", "broadcast"),
    "HorovodBroadcastInplaceResource": ("horovod_broadcast_inplace_resource", "broadcast"),
    "HorovodAlltoall": ("horovod_alltoall", "alltoall"),
    "HorovodReducescatter": ("horovod_reducescatter", "reducescatter"),
    "HorovodGroupedReducescatter": ("horovod_grouped_reducescatter", "reducescatter"),
    "HorovodJoin": ("horovod_join", "join"),
}

sees_graphs = False


def _needs(op: str) -> str:
    return "join" if op == "join" else "all"


def _attribute(node: Any, name: str, default: Any) -> Any:
    try:
        return node.get_attr(name)
    except ValueError:
        return default


class GraphCollectives:
    """All of them count as submitted from the moment that the graph is entered."""

    def __init__(self) -> None:
        self._names: dict[tuple[bool, str, int, int | None], dict[str, None]] = {}

    def add(self, node: Any, prefix: str, is_sure: bool) -> None:
        if node.type not in _TYPES:
            return
        op, name = _TYPES[node.type][1], prefix + node.name
        if op == "join":
            name = op
        elif _attribute(node, "ignore_name_scope", False):
            name = name.rpartition("/")[2]
        process_set = _attribute(node, "process_set_id", 0)
        kind = (not is_sure, op, process_set, _attribute(node, "root_rank", None))
        self._names.setdefault(kind, {})[name] = None

    def enter(self, frame: FrameType | None) -> Entered:
        if not self._names or not HOOK.on:
            return []
        site = site_of(frame)
        sure: Entered = []
        unsure: Entered = []
        for (soft, op, process_set, root), names in self._names.items():
            group = horovod.group_of(process_set)
            if group is not None:
                call = group.call(site, op, _needs(op), root, soft=soft, computes=True)
                (unsure if soft else sure).append((call, self._submit(call, op, names)))
        if sure or unsure:
            # Only a few can be shown: those that are sure to run, and of them the rarest, which
            # are the likeliest to be missing from another rank's graph.
            cells = _rarest_first(sure) + _rarest_first(unsure)
            _waits.begin(cells[0], cells[1:])
        return sure + unsure

    def _submit(self, call: Call, op: str, names: dict[str, None]) -> list[int]:
        known = _names.recurring(call)
        cells: list[int] | None = known.get(self)
        if cells:
            _names.submit_again(call, cells)
            return cells
        cells = [_names.submit(call, op, name) for name in names]
        if all(record.words[cell] > 1 for cell in cells):
            known[self] = cells
        return cells


def _rarest_first(entered: Entered) -> list[int]:
    cells = chain.from_iterable(cells for _, cells in entered)
    return sorted(cells, key=record.words.__getitem__)


def leave_graph(entered: Entered) -> None:
    if entered:
        _waits.end(monotonic_ns())  # Its time is not counted as waiting, since most is work.
    for call, cells in entered:
        _names.complete_all(call, cells)
    for call, _ in entered:
        if call.fields["needs"] == "join":
            _names.start_over(call.group)


def graph_raised(entered: Entered, error: BaseException) -> bool:
    """Say whether Horovod raised it, rather than the job's own part of the graph."""
    if entered:
        _waits.end(monotonic_ns())
    # Keras finds the end of its data by a step that fails to read a batch, and so reduces nothing.
    found_no_batch = type(error).__name__ == "OutOfRangeError"
    for call, cells in entered:
        if found_no_batch:
            for cell in cells:
                _names.withdraw(call, cell)
        else:
            _names.complete_all(call, cells)
            call.group.doubt()
    return bool(entered) and "horovod" in str(error).lower()


def _begin_eager(
    name: str, op: str, options: dict[str, Any], frame: FrameType | None
) -> horovod.Wait | None:
    tensorflow = sys.modules["tensorflow"]
    if not tensorflow.executing_eagerly():
        if not tensorflow.inside_function():
            blind("horovod.tensorflow: graphs that a Session runs are not watched")
        return None
    group, root = horovod.group_of(options.get("process_set_id", 0)), options.get("root_rank")
    if group is None or (root is not None and root not in group.members):
        return None
    call = group.call(site_of(frame), op, _needs(op), None if root is None else int(root))
    return horovod.begin_blocking(call, op, name)


def _watch_eager(node_type: str, op: str) -> Watch:
    # An eager operation is named after its type, whatever name the job gives it.
    name = op if op == "join" else node_type

    def begin(arguments: Arguments, options: Options, frame: FrameType | None) -> Any:
        wait = _begin_eager(name, op, options, frame)
        return wait and (wait, arguments)

    def end(begun: Any, result: object, error: BaseException | None) -> None:
        wait, arguments = begun
        if error is not None and arguments:
            shape, dtype = describe(arguments[0])
            wait[0].redescribe((shape, dtype and arguments[0].dtype.name))
        horovod.end_blocking(wait, result, error)
        if op == "join":
            _names.start_over(wait[0].group)

    return lambda real: unconverted(around(HOOK, begin, end)(real))


def install(module: Any) -> None:
    if not horovod.is_known_version():
        HOOK.on = False
        return
    if not sees_graphs:
        blind(f"tensorflow {module.tf.__version__}: operations inside tf.function are not watched")
    for node_type, (function, op) in _TYPES.items():
        replace(module.MPI_LIB, function, _watch_eager(node_type, op))
