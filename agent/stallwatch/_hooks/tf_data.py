"""``tf.data`` data sets, where Python iterates over them."""

from __future__ import annotations

import functools
import sys

from stallwatch._data.loaders import Pass
from stallwatch._data.tracking import PASS, watch_next
from stallwatch._guard import Hook, hide_wrapper

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

HOOK = Hook("tf.data", communicates=False)


def _begin(module: Any, dataset: Any, iterator: Any, frame: FrameType) -> None:
    if module.context.executing_eagerly():
        try:
            length = int(dataset.cardinality())
        except Exception:
            length = -1
        vars(iterator)[PASS] = Pass(dataset, frame, length if length >= 0 else None, trusted=True)


def _left_alone_by_autograph(function: Any) -> Any:
    function.autograph_info__ = None
    return function


def install(module: Any) -> None:
    real_iter = module.DatasetV2.__iter__
    iterators = module.iterator_ops.OwnedIterator
    real_next = iterators.__next__
    watched_next = watch_next(real_next, HOOK)
    is_eager = module.context.executing_eagerly

    @functools.wraps(real_iter)
    def __iter__(self: Any) -> Any:
        try:
            iterator = real_iter(self)
        except BaseException as error:
            hide_wrapper(error)
            raise
        HOOK.attempt(_begin, module, self, iterator, sys._getframe())
        return iterator

    @functools.wraps(real_next)
    def __next__(self: Any) -> Any:
        try:
            # While a function is traced, no batch is read.
            return watched_next(self) if is_eager() else real_next(self)
        except BaseException as error:
            hide_wrapper(error)
            raise

    iterators.__next__ = _left_alone_by_autograph(__next__)
    module.DatasetV2.__iter__ = _left_alone_by_autograph(__iter__)
