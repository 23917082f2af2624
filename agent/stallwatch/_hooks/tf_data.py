"""Counts the batches of ``tf.data`` data sets, where Python iterates over them."""

from stallwatch._data.loaders import Pass
from stallwatch._data.tracking import next_batch, passes
from stallwatch._guard import Hook, Invocation
from stallwatch._hooks.tensorflow_graphs import unconverted
from stallwatch._types import Any, Steps

HOOK = Hook("tf.data", "steps", unconverted)


def _iterate(invocation: Invocation) -> Steps:
    yield
    if invocation.error is None:
        dataset = invocation.args[0]
        try:
            length = int(dataset.cardinality())
        except Exception:
            length = -1
        begun = Pass(dataset, invocation.frame, length if length >= 0 else None, trusted=True)
        passes.put(invocation.result, begun)


def install(module: Any) -> None:
    # While a function is traced, no batch is read.
    is_eager, iterators = module.context.executing_eagerly, module.iterator_ops.OwnedIterator
    HOOK.wrap(module.DatasetV2, "__iter__", lambda each: _iterate(each) if is_eager() else None)
    HOOK.wrap(iterators, "__next__", lambda each: next_batch(each) if is_eager() else None)
