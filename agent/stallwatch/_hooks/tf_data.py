"""``tf.data`` data sets, where Python iterates over them."""

from __future__ import annotations

from stallwatch._data.loaders import Pass
from stallwatch._data.tracking import passes, watch_next
from stallwatch._guard import Hook, hide_wrapper
from stallwatch._hooks.tensorflow_graphs import unconverted
from stallwatch._replacing import around, replace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from stallwatch._replacing import Arguments, Function, Options

HOOK = Hook("tf.data", "steps")


def _begin(asked: Any, iterator: Any, error: BaseException | None) -> None:
    dataset, frame = asked
    if error is None:
        try:
            length = int(dataset.cardinality())
        except Exception:
            length = -1
        passes.put(iterator, Pass(dataset, frame, length if length >= 0 else None, trusted=True))


def install(module: Any) -> None:
    # While a function is traced, no batch is read.
    is_eager = module.context.executing_eagerly

    def asked_to_iterate(arguments: Arguments, options: Options, frame: FrameType | None) -> Any:
        return (arguments[0], frame) if is_eager() else None

    def watch_eager_next(real: Function) -> Function:
        watched = watch_next(real, HOOK)

        def __next__(self: Any) -> Any:
            try:
                return watched(self) if is_eager() else real(self)
            except BaseException as error:
                hide_wrapper(error)
                raise

        return unconverted(__next__)

    replace(module.iterator_ops.OwnedIterator, "__next__", watch_eager_next)
    watch_iter = around(HOOK, asked_to_iterate, _begin)
    replace(module.DatasetV2, "__iter__", lambda real: unconverted(watch_iter(real)))
