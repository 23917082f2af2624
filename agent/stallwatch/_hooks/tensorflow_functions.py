"""Counts the steps and Horovod operations in calls of ``tf.function``, as in Keras's ``fit``."""

from __future__ import annotations

import collections
import sys
import weakref

from stallwatch._data.steps import optimizer_stepped
from stallwatch._guard import Hook, Invocation
from stallwatch._hooks import horovod_tensorflow
from stallwatch._hooks.tensorflow_graphs import operations_run, trainable_variables, unconverted
from stallwatch._types import Any, Steps

HOOK = Hook("tf.function", "communication", unconverted)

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


def _call_graph(invocation: Invocation) -> Steps:
    graph = invocation.args[0].graph
    plan = _plans.get(graph) or _plans.setdefault(graph, _Plan(graph))
    yield from plan.collectives.run(invocation)
    if invocation.error is None and plan.optimizer is not None:
        optimizer_stepped(plan.optimizer)


def install(module: Any) -> None:
    functions = getattr(module, "ConcreteFunction", None)
    if functions is None or horovod_tensorflow.sees_graphs:
        return  # Of the modules that have held this class, a version may have several.
    # Called from another function that is being traced, it only becomes part of that.
    is_eager = module.context.executing_eagerly
    HOOK.wrap(functions, "_call_flat", lambda each: _call_graph(each) if is_eager() else None)
    horovod_tensorflow.sees_graphs = True
