"""Watches horovod.tensorflow and horovod.keras: eager operations, and those inside a graph."""

from __future__ import annotations

import sys
from functools import partial
from time import monotonic_ns

from stallwatch import _ending, _names, _waits
from stallwatch._groups import Call, describe
from stallwatch._guard import Hook, Invocation, blind
from stallwatch._hooks import horovod
from stallwatch._hooks.tensorflow_graphs import unconverted
from stallwatch._record import record
from stallwatch._types import Any, Steps

HOOK = Hook("horovod.tensorflow", "communication", unconverted)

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


def _attribute(node: Any, name: str, default: Any) -> Any:
    try:
        return node.get_attr(name)
    except ValueError:
        return default


class GraphCollectives:
    """A graph's Horovod operations. All count as submitted from the moment that it is entered."""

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

    def run(self, invocation: Invocation) -> Steps:
        """Count them for one call of the graph, and show the thread as waiting for them."""
        entered: list[tuple[Call, list[int]]] = []
        sure: list[int] = []
        unsure: list[int] = []
        for (soft, op, process_set, root), names in self._names.items() if HOOK.on else ():
            call = horovod.call_of(
                op, process_set, root, invocation.frame, soft=soft, computes=True
            )
            if call is not None:
                entered.append((call, self._submit(call, op, names)))
                (unsure if soft else sure).extend(entered[-1][1])
        if entered:
            # Only a few can be shown: those that are sure to run, and of them the rarest, which
            # are the likeliest to be missing from another rank's graph.
            count = record.words.__getitem__
            shown = sorted(sure, key=count) + sorted(unsure, key=count)
            _waits.begin(shown[0], shown[1:])
        yield
        if entered:
            _waits.end(monotonic_ns())  # Its time is not counted as waiting, since most is work.
            _leave_graph(entered, invocation.error)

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


def _leave_graph(entered: list[tuple[Call, list[int]]], error: BaseException | None) -> None:
    for call, cells in entered:
        # Keras finds the end of its data by a step that reads no batch, and so reduces nothing.
        if type(error).__name__ == "OutOfRangeError":
            _names.withdraw(call, cells)
        else:
            _names.complete_all(call, cells)
            if error is not None:
                call.group.mark_inexact()
    for call, _ in entered:
        if error is None and call.fields["needs"] == "join":
            _names.reset_counts(call.group)
    if "horovod" in str(error).lower():  # Otherwise the job's own part of the graph raised it.
        _ending.raised_by_framework(error)


def _eager(node_type: str, op: str, invocation: Invocation) -> Steps:
    tensorflow, args, kwargs = sys.modules["tensorflow"], invocation.args, invocation.kwargs
    if not tensorflow.executing_eagerly():
        if not tensorflow.inside_function():
            blind("horovod.tensorflow: graphs that a Session runs are not watched")
        return
    process_set, root = kwargs.get("process_set_id", 0), kwargs.get("root_rank")
    if call := horovod.call_of(op, process_set, root, invocation.frame):
        # An eager operation is named after its type, whatever name the job gives it.
        yield from horovod.blocking(invocation, call, op, op if op == "join" else node_type)
        if invocation.error is not None and args:
            shape, dtype = describe(args[0])
            call.redescribe((shape, dtype and args[0].dtype.name))
        if op == "join":
            _names.reset_counts(call.group)


def install(module: Any) -> None:
    if not horovod.is_known_version():
        HOOK.on = False
        return
    if not sees_graphs:
        blind(f"tensorflow {module.tf.__version__}: operations inside tf.function are not watched")
    for node_type, (function, op) in _TYPES.items():
        HOOK.wrap(module.MPI_LIB, function, partial(_eager, node_type, op))
