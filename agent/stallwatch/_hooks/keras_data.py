"""Counts the batches of Keras's ``fit`` on TensorFlow. Its graph fetches them, out of sight."""

from __future__ import annotations

import sys
from functools import partial
from math import prod

from stallwatch._attached import Attached
from stallwatch._data.loaders import Pass
from stallwatch._guard import Hook
from stallwatch._replacing import Proxy, hide_probe_frames, replace
from stallwatch._types import Any, FrameType, Function, Iterator

HOOK = Hook("Keras fit", "steps")
_epochs = Attached()


class _Epoch:
    """One pass of Keras 2's ``DataHandler`` or Keras 3's ``TFEpochIterator``."""

    def __init__(self, handler: Any, frame: FrameType) -> None:
        self._is_keras3 = hasattr(handler, "data_adapter")
        if self._is_keras3:
            # The length that it learns of a stream counts the step that found no batch.
            self._left = handler.steps_per_epoch or handler.data_adapter.num_batches
        else:
            self._left = handler._inferred_steps
        self._promised = 0
        self._pass = Pass(handler, frame, self._left, trusted=True, is_loop=True)
        self._size = self._batch_size(handler)
        _epochs.put(handler, self)

    def _batch_size(self, handler: Any) -> tuple[int, int]:
        """Return the samples and elements of a full batch, each 0 where it is not declared."""
        try:
            if self._is_keras3:
                dataset, samples = handler._distributed_dataset, handler.data_adapter.batch_size
            else:
                dataset, samples = handler._dataset, handler._adapter.batch_size()
            specs = sys.modules["tensorflow"].nest.flatten(dataset.element_spec)
            rows = [spec.shape.as_list()[1:] for spec in specs]
            while samples is None and dataset is not None:
                samples = getattr(dataset, "_batch_size", None)
                dataset = getattr(dataset, "_input_dataset", None)
            samples = int(samples or 0)
        except Exception:
            return 0, 0
        return samples, 0 if any(None in row for row in rows) else samples * sum(map(prod, rows))

    def step(self, handler: Any) -> None:
        batches = handler.steps_per_execution if self._is_keras3 else handler._step_increment + 1
        if self._left is not None:
            batches = max(min(batches, self._left), 1)
            self._left -= batches
        self._promised = batches
        self._pass.batch_requested()
        self._pass.batches_assumed(batches, *self._size)

    def finish(self) -> None:
        self._pass.batch_requested()
        self._pass.exhausted()

    def found_empty(self) -> None:
        self._pass.take_back(self._promised, *self._size)
        self._pass.exhausted()


class _Catcher(Proxy):
    """Wraps the context in which Keras finds a stream's end, by a step that gets no batch."""

    __slots__ = ("handler",)
    OWN = ("real", "handler")

    def __init__(self, real: Any, handler: Any) -> None:
        Proxy.__init__(self, real)
        object.__setattr__(self, "handler", handler)

    def __enter__(self) -> Any:
        return self.real.__enter__()

    def __exit__(self, *failure: Any) -> Any:
        was_caught, epoch = self.real.__exit__(*failure), _epochs.get(id(self.handler))
        if was_caught and epoch is not None:
            HOOK.attempt(epoch.found_empty)
        return was_caught


def _wrap_loop(handlers: type, real: Function) -> Function:
    """Count the steps of an epoch. The wrapper is a generator, as the original is."""

    def loop(self: Any) -> Iterator[Any]:
        epoch = HOOK.attempt(_Epoch, self, sys._getframe()) if isinstance(self, handlers) else None
        try:
            for step in real(self):
                if epoch:
                    HOOK.attempt(epoch.step, self)
                yield step
        except Exception as error:
            hide_probe_frames(error)
            raise
        if epoch:
            HOOK.attempt(epoch.finish)

    return loop


def _wrap_catcher(real: Function) -> Function:
    return lambda *args, **kwargs: _Catcher(real(*args, **kwargs), args[0])


def install(module: Any) -> None:
    is_keras3 = hasattr(module, "TFEpochIterator")
    handlers = module.TFEpochIterator if is_keras3 else module.DataHandler
    for name, wrap in (
        ("_enumerate_iterator" if is_keras3 else "steps", partial(_wrap_loop, handlers)),
        ("catch_stop_iteration", _wrap_catcher),
    ):
        replace(next(base for base in handlers.__mro__ if name in vars(base)), name, wrap)
