"""Counts the batches of Accelerate's loaders, which read one ahead of the loop."""

from __future__ import annotations

from stallwatch._hooks import torch_data
from stallwatch._types import Any

HOOK = torch_data.HOOK


def _length(loader: Any, *_: object) -> tuple[int | None, bool]:
    length, is_exact = torch_data.loader_length(vars(loader).get("base_dataloader", loader))
    return length and max(length - loader.skip_batches, 0), is_exact


def _dispatched_length(loader: Any, *_: object) -> tuple[int | None, bool]:
    """Rank 0 reads all batches, and shares them out."""
    length = torch_data.loader_length(vars(loader).get("base_dataloader", loader))[0]
    if length is None:
        return None, False
    ranks = 1 if loader.split_batches else loader.state.num_processes
    length = length // ranks if loader._drop_last else -(-length // ranks)
    return max(length - loader.skip_batches, 0), False


def install(module: Any) -> None:
    torch_data.loaders.watch(module.DataLoaderShard, _length)
    torch_data.loaders.watch(module.SkipDataLoader, _length)
    torch_data.loaders.watch(module.DataLoaderDispatcher, _dispatched_length, splits_batches=True)
