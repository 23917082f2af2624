"""Counts batches where Lightning's loops take them.

Its fetcher reads a stream one batch ahead, and its training loop never asks beyond the last batch.
"""

from __future__ import annotations

import sys

from stallwatch._data.loaders import Pass
from stallwatch._data.tracking import passes
from stallwatch._guard import Invocation
from stallwatch._hooks import torch_data
from stallwatch._types import Any

HOOK = torch_data.HOOK


def _length(fetcher: Any, _: object, opened: list[Pass]) -> tuple[int | None, bool]:
    return getattr(fetcher, "length", None), bool(opened) and all(each.trusted for each in opened)


def _batch_trained(invocation: Invocation) -> None:
    fetcher = invocation.argument(1, "data_fetcher")
    if (current := passes.get(id(fetcher))) and fetcher.done and current.is_open():
        current.batch_requested()
        current.exhausted()


def install(module: Any) -> None:
    fetchers = sys.modules.get(f"{module.__package__}.fetchers")
    fetcher = getattr(fetchers, "_PrefetchDataFetcher", None)
    if fetcher and hasattr(module._TrainingEpochLoop, "_should_check_val_fx"):
        torch_data.loaders.watch(fetcher, _length)
        HOOK.wrap(module._TrainingEpochLoop, "_should_check_val_fx", _batch_trained)
