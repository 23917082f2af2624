"""Keras's ``fit`` on TensorFlow. Its graph fetches the batches, so only their number is seen."""

from __future__ import annotations

import sys
from math import prod

from stallwatch._attached import Attached
from stallwatch._data.loaders import Pass
from stallwatch._guard import Hook, hide_wrapper
from stallwatch._replacing import StandIn, replace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable, Iterator

    Shape = tuple[int, int]
    """The samples and elements of a full batch, each 0 where it is not declared."""

HOOK = Hook("Keras fit", "steps")
_epochs = Attached()


class _Keras2:
    owner, loop = "DataHandler", "steps"

    @staticmethod
    def length(handler: Any) -> Any:
        return handler._inferred_steps

    @staticmethod
    def source(handler: Any) -> tuple[Any, Any]:
        return handler._dataset, handler._adapter.batch_size()

    @staticmethod
    def batches_in_step(handler: Any) -> Any:
        return handler._step_increment + 1


class _Keras3:
    owner, loop = "TFEpochIterator", "_enumerate_iterator"

    @staticmethod
    def length(handler: Any) -> Any:
        # The length that it learns of a stream counts the step that found no batch.
        return handler.steps_per_epoch or handler.data_adapter.num_batches

    @staticmethod
    def source(handler: Any) -> tuple[Any, Any]:
        return handler._distributed_dataset, handler.data_adapter.batch_size

    @staticmethod
    def batches_in_step(handler: Any) -> Any:
        return handler.steps_per_execution


def _shape(keras: Any, handler: Any) -> Shape:
    try:
        dataset, samples = keras.source(handler)
        specs = sys.modules["tensorflow"].nest.flatten(dataset.element_spec)
        rows = [spec.shape.as_list()[1:] for spec in specs]
        while samples is None and dataset is not None:
            samples = getattr(dataset, "_batch_size", None)
            dataset = getattr(dataset, "_input_dataset", None)
        samples = int(samples or 0)
    except Exception:
        return 0, 0
    return samples, 0 if any(None in row for row in rows) else samples * sum(map(prod, rows))


class _Epoch:
    def __init__(self, keras: Any, handler: Any, frame: FrameType) -> None:
        self._left, self._promised = keras.length(handler), 0
        self._pass = Pass(handler, frame, self._left, trusted=True, is_loop=True)
        self._shape = _shape(keras, handler)
        _epochs.put(handler, self)

    def hand(self, batches: int) -> None:
        if self._left is not None:
            batches = max(min(batches, self._left), 1)
            self._left -= batches
        self._promised = batches
        self._pass.asked()
        self._pass.handed_unseen(batches, *self._shape)

    def finish(self) -> None:
        self._pass.asked()
        self._pass.ran_out()

    def found_empty(self) -> None:
        self._pass.take_back(self._promised, *self._shape)
        self._pass.ran_out()


class _Catcher(StandIn):
    """Keras learns the length of a stream by running a step that finds it empty."""

    __slots__ = ("handler",)
    OWN = ("real", "handler")

    def __init__(self, real: Any, handler: Any) -> None:
        StandIn.__init__(self, real)
        object.__setattr__(self, "handler", handler)

    def __enter__(self) -> Any:
        return self.real.__enter__()

    def __exit__(self, *failure: Any) -> Any:
        was_caught, epoch = self.real.__exit__(*failure), _epochs.get(id(self.handler))
        if was_caught and epoch is not None:
            HOOK.attempt(epoch.found_empty)
        return was_caught


def _watch_loop(real: Callable[[Any], Iterator[Any]], keras: Any, handlers: type) -> Any:
    def hand(epoch: _Epoch, handler: Any) -> None:
        epoch.hand(keras.batches_in_step(handler))

    def loop(self: Any) -> Iterator[Any]:
        is_watched = isinstance(self, handlers)
        epoch = HOOK.attempt(_Epoch, keras, self, sys._getframe()) if is_watched else None
        try:
            for step in real(self):
                if epoch:
                    HOOK.attempt(hand, epoch, self)
                yield step
        except Exception as error:
            hide_wrapper(error)
            raise
        if epoch:
            HOOK.attempt(epoch.finish)

    return loop


def install(module: Any) -> None:
    keras: Any = _Keras3 if hasattr(module, _Keras3.owner) else _Keras2
    handlers = getattr(module, keras.owner)
    for name, watch in (
        (keras.loop, lambda real: _watch_loop(real, keras, handlers)),
        (
            "catch_stop_iteration",
            lambda real: lambda *args, **kwds: _Catcher(real(*args, **kwds), args[0]),
        ),
    ):
        replace(next(base for base in handlers.__mro__ if name in vars(base)), name, watch)
