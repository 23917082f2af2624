"""The loop of Keras 2's ``fit``. Its graph fetches the batches, so only their number is seen."""

from __future__ import annotations

import functools
import sys
from math import prod

from stallwatch._data.loaders import Pass
from stallwatch._data.tracking import PASS
from stallwatch._guard import Hook, hide_wrapper

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Iterator

HOOK = Hook("Keras fit", communicates=False)


def _batch_size(handler: Any) -> int:
    size, dataset = handler._adapter.batch_size(), handler._dataset
    while size is None and dataset is not None:
        size = getattr(dataset, "_batch_size", None)
        dataset = getattr(dataset, "_input_dataset", None)
    return int(size or 0)


def _amounts(handler: Any) -> tuple[int, int]:
    """The samples and elements of a full batch, each 0 where it is not declared."""
    try:
        samples = _batch_size(handler)
        specs = sys.modules["tensorflow"].nest.flatten(handler._dataset.element_spec)
        rows = [spec.shape.as_list()[1:] for spec in specs]
    except Exception:
        return 0, 0
    return samples, 0 if any(None in row for row in rows) else samples * sum(map(prod, rows))


def _begin(handler: Any, frame: FrameType) -> Pass:
    current = Pass(handler, frame, handler._inferred_steps, trusted=True, is_loop=True)
    vars(handler)[PASS] = current
    return current


def _hand(current: Pass, handler: Any, amounts: tuple[int, int]) -> None:
    current.asked()
    current.handed_unseen(handler._step_increment + 1, *amounts)


def _finish(current: Pass) -> None:
    current.asked()
    current.ran_out()


def _found_empty(handler: Any) -> None:
    current = vars(handler).get(PASS)
    if current is not None:
        current.ran_out(never_came=handler._step_increment + 1)


class _Catcher:
    """Keras learns the length of a stream by running a step that finds it empty."""

    def __init__(self, real: Any, handler: Any) -> None:
        self._real = real
        self._handler = handler

    def __enter__(self) -> Any:
        return self._real.__enter__()

    def __exit__(self, *failure: Any) -> Any:
        was_caught = self._real.__exit__(*failure)
        if was_caught:
            HOOK.attempt(_found_empty, self._handler)
        return was_caught


def install(module: Any) -> None:
    handlers = module.DataHandler
    real_steps, real_catch = handlers.steps, handlers.catch_stop_iteration

    @functools.wraps(real_steps)
    def steps(self: Any) -> Iterator[Any]:
        current = HOOK.attempt(_begin, self, sys._getframe())
        amounts = _amounts(self)
        try:
            for step in real_steps(self):
                HOOK.attempt(_hand, current, self, amounts)
                yield step
        except Exception as error:
            hide_wrapper(error)
            raise
        HOOK.attempt(_finish, current)

    @functools.wraps(real_catch)
    def catch_stop_iteration(self: Any) -> _Catcher:
        return _Catcher(real_catch(self), self)

    handlers.steps, handlers.catch_stop_iteration = steps, catch_stop_iteration
