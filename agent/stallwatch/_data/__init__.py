"""Watches what a rank reads from its input."""

from __future__ import annotations

from stallwatch import _layout as layout
from stallwatch._record import record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterable, TypeVar

    Batch = TypeVar("Batch")


def count_step(samples: int | None, tokens: int | None) -> None:
    record.words[layout.EXPLICIT_STEPS] += 1


def tracked(batches: Iterable[Batch]) -> Iterable[Batch]:
    return batches
