"""Calls of ``tf.function``, and so Keras's ``fit``: their steps and their Horovod operations."""

from __future__ import annotations

import collections
import sys
import weakref

from stallwatch import _ending
from stallwatch._data.steps import optimizer_stepped
from stallwatch._guard import Hook
from stallwatch._hooks import horovod_tensorflow
from stallwatch._hooks.tensorflow_graphs import operations_run, trainable_variables, unconverted
from stallwatch._replacing import around, replace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from stallwatch._replacing import Arguments, Options

    Inside = tuple["_Plan", horovod_tensorflow.Entered]

HOOK = Hook("tf.function", "communication")

_UPDATES = (
    *("AssignAddVariableOp", "AssignSubVariableOp"),
    *("ResourceApply", "ResourceSparseApply", "ResourceScatter"),
)


class _Optimizer:
    """Stands for an optimizer, of which a graph shows only the variables that it updates."""


_optimizers: dict[str, _Optimizer] = collections.defaultdict(_Optimizer)


class _Plan:
    def __init__(self, graph: Any) -> None:
        self.collectives = horovod_tensorflow.GraphCollectives()
        trainable, updated = trainable_variables(graph), []
        if trainable or "horovod.tensorflow.mpi_ops" in sys.modules:
            for scope, op in operations_run(graph):
                if op.type.startswith("Horovod"):
                    self.collectives.add(op, scope.prefix, scope.is_sure)
                elif op.type.startswith(_UPDATES):
                    variable = scope.origin(op.inputs[0])
                    if variable.graph is graph and variable.name in trainable:
                        updated.append(trainable[variable.name])
        self.optimizer = _optimizers[min(updated)] if updated else None


_plans: weakref.WeakKeyDictionary[Any, _Plan] = weakref.WeakKeyDictionary()


def _enter(graph: Any, frame: FrameType | None) -> Inside:
    plan = _plans.get(graph)
    if plan is None:
        plan = _plans[graph] = _Plan(graph)
    return plan, plan.collectives.enter(frame)


def _leave(inside: Inside, result: object, error: BaseException | None) -> None:
    plan, entered = inside
    if error is None:
        horovod_tensorflow.leave_graph(entered)
        if plan.optimizer is not None:
            optimizer_stepped(plan.optimizer)
    elif horovod_tensorflow.graph_raised(entered, error):
        _ending.raised_by_framework(error)


def install(module: Any) -> None:
    functions = getattr(module, "ConcreteFunction", None)
    if functions is None or horovod_tensorflow.sees_graphs:
        return  # Of the modules that have held this class, a version may have several.
    is_eager = module.context.executing_eagerly

    def called(arguments: Arguments, options: Options, frame: FrameType | None) -> Inside | None:
        # Called from another function that is being traced, it only becomes part of that.
        return _enter(arguments[0].graph, frame) if is_eager() else None

    replace(functions, "_call_flat", lambda real: unconverted(around(HOOK, called, _leave)(real)))
    horovod_tensorflow.sees_graphs = True
