"""Calls of ``tf.function``, and so Keras's ``fit``: their steps and their Horovod operations."""

from __future__ import annotations

import collections
import functools
import sys
import weakref

from stallwatch import _ending
from stallwatch._data.steps import optimizer_stepped
from stallwatch._guard import Hook, hide_wrapper
from stallwatch._hooks import horovod_tensorflow
from stallwatch._hooks.tensorflow_graphs import operations_run, trainable_variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

HOOK = Hook("tf.function")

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


def _enter(graph: Any, frame: FrameType | None) -> tuple[_Plan, horovod_tensorflow.Entered]:
    plan = _plans.get(graph)
    if plan is None:
        plan = _plans[graph] = _Plan(graph)
    return plan, plan.collectives.enter(frame)


def _leave(plan: _Plan, entered: horovod_tensorflow.Entered) -> None:
    horovod_tensorflow.leave_graph(entered)
    if plan.optimizer is not None:
        optimizer_stepped(plan.optimizer)


def install(module: Any) -> None:
    functions = getattr(module, "ConcreteFunction", None)
    if functions is None or horovod_tensorflow.sees_graphs:
        return  # Of the modules that have held this class, a version may have several.
    real, is_eager = functions._call_flat, module.context.executing_eagerly

    @functools.wraps(real)
    def call_flat(self: Any, *arguments: Any, **options: Any) -> Any:
        # Called from another function that is being traced, it only becomes part of that.
        call = HOOK.attempt(_enter, self.graph, sys._getframe().f_back) if is_eager() else None
        try:
            result = real(self, *arguments, **options)
        except BaseException as error:
            if call and HOOK.attempt(horovod_tensorflow.graph_raised, call[1], error):
                _ending.raised_by_framework(error)
            hide_wrapper(error)
            raise
        if call:
            HOOK.attempt(_leave, *call)
        return result

    functions._call_flat = horovod_tensorflow.unconverted(call_flat)
    horovod_tensorflow.sees_graphs = True
