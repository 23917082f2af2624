"""Optional hints for stallwatch, from inside a training script.

All three are harmless where nothing watches. Every other name in this package is private.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, ContextManager, Iterable, TypeVar

    _Batch = TypeVar("_Batch")
del TYPE_CHECKING

__all__ = ["phase", "step", "track"]

_watched = False
_count_step: Callable[[int | None, int | None], None] | None = None


def _watch() -> None:
    global _watched
    from stallwatch._start import start

    _watched = start()


def step(samples: int | None = None, tokens: int | None = None) -> None:
    """Count one training step, and the samples and tokens that this rank had in it."""
    global _count_step
    if _watched:
        if _count_step is None:
            from stallwatch import _output
            from stallwatch._data.steps import count_step

            _output.HOOK.attempt(_output.watch_streams)
            _count_step = count_step
        _count_step(samples, tokens)


def track(batches: Iterable[_Batch]) -> Iterable[_Batch]:
    """Count the batches of any iterable: ``for batch in stallwatch.track(batches)``."""
    if _watched:
        from stallwatch._data.tracking import tracked

        return tracked(batches)  # type: ignore[no-any-return]
    return batches


def phase(name: str) -> ContextManager[None]:
    """Name a long stretch of work without steps: ``with stallwatch.phase("checkpoint")``."""
    from stallwatch._phases import Phase

    return Phase(name, _watched)
