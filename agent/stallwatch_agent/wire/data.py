"""What a rank has read from its input, and how its steps go.

A healthy node sends this too, so the parts that repeat go as arrays. Add fields at their ends.
"""

from typing import Annotated, Literal

from msgspec import Meta

from stallwatch_agent.wire.base import Count, Name, Seconds, Struct, Text, WorldSize
from stallwatch_agent.wire.ledger import Site

Amount = Annotated[float, Meta(ge=0, le=1e30)]

Ending = Literal["plain", "capped", "open", "joins"]
"""What a loop's code says of its end.

A ``plain`` loop takes every batch. A ``capped`` one may leave a pass early. An ``open`` one may go
round its data until some other count is reached, or its code is not understood. Where it
``joins``, a rank that has run out stands in for its missing batches.
"""

Driver = Literal["for", "next", "other"]
"""What asks for the batches: the user's ``for`` or ``next``, or a library, generator or thread."""


class Pass(Struct, frozen=True, array_like=True):
    """One time through a loader."""

    epoch: Count
    length: Count | None = None
    batches: Count = 0
    exhausted: bool = False
    """Its reader has come to the end. That may be a helper thread, which is ahead of the loop."""
    synced: Count = 0
    """How many of the batches held a collective."""
    samples: Count = 0
    elements: Count = 0
    input_s: Seconds = 0.0
    compute_s: Seconds = 0.0


class Outlier(Struct, frozen=True, array_like=True):
    """A batch with collectives whose number, or distance from the last, had hardly been seen."""

    batch: Count
    """Counted over all passes."""
    epoch: Count
    place: Count
    gap: Count
    operations: Count


class SyncPattern(Struct, frozen=True, kw_only=True):
    """How one group's collectives fall among the batches: usually ``operations`` every ``gap``."""

    group: Name
    size: WorldSize
    gap: Annotated[int, Meta(ge=1, le=2**48)] = 1
    operations: Annotated[int, Meta(ge=1, le=2**48)] = 1
    steady: bool = False
    """Most batches are as usual."""
    batches: Count = 0
    """Completed, in all passes."""
    marks: Annotated[tuple[Count | None, ...], Meta(max_length=32)] = ()
    """The collectives so far, at batches that ranks sampled at different moments have in common.

    Mark ``k`` is for the latest batch whose lowest set bit is ``k``.
    """
    oddities: Annotated[tuple[Outlier, ...], Meta(max_length=8)] = ()
    repertoire: Count = 0
    """A checksum of the kinds and shapes of its collectives."""


def marked_batch(batches: int, level: int) -> int:
    """The batch that mark ``level`` is for. It is below 1 if there is none yet."""
    return (batches - (1 << level)) >> (level + 1) << (level + 1) | 1 << level


class Loader(Struct, frozen=True, kw_only=True):
    """One loop over batches."""

    site: Site
    length: Count | None = None
    epoch: Count = 0
    """Passes begun, so the first is 1."""
    batches: Count = 0
    """Handed out in this pass."""
    exhausted: bool = False
    """The loop itself was seen to come to the end of this pass."""
    slot: Count = 0
    """Tells apart the sources that one line goes through."""
    batch_s: Seconds | None = None
    """From one batch to the next, of late."""
    trusted: bool = False
    """The length is more than the claim of a stream or a batch sampler."""
    ending: Ending = "open"
    driver: Driver = "other"
    trains: bool = False
    passes: Annotated[tuple[Pass, ...], Meta(max_length=8)] = ()
    """The first and the latest few, oldest first."""
    rhythms: Annotated[tuple[SyncPattern, ...], Meta(max_length=8)] = ()
    fingerprints: Annotated[tuple[Count, ...], Meta(max_length=32)] = ()
    """Checksums of a few values of some batches and samples, each with its index."""
    repeats_order: bool = False
    """Its latest passes were all shuffled in the same way."""


class Figure(Struct, frozen=True, array_like=True):
    """An amount for each step. ``low`` and ``high`` are the extremes among the recent windows."""

    low: Amount
    mean: Amount
    high: Amount
    long_mean: Amount
    deviation: Amount = 0.0
    """The standard deviation of single steps, in the recent windows."""
    long_deviation: Amount = 0.0


class Span(Struct, frozen=True, kw_only=True):
    """The last few windows of some seconds each, and the long run of some minutes."""

    where: Text
    role: Count = 0
    """A checksum of the lines from which it keeps making collectives."""
    groups: Annotated[tuple[tuple[Name, WorldSize], ...], Meta(max_length=8)] = ()
    """The keys and sizes of the groups that those are in."""
    steps: Annotated[int, Meta(ge=1, le=2**63 - 1)]
    seconds: Seconds
    long_steps: Annotated[int, Meta(ge=1, le=2**63 - 1)]
    long_seconds: Seconds


class Load(Struct, frozen=True, kw_only=True):
    span: Span
    samples: Figure | None = None
    elements: Figure | None = None


class Timing(Struct, frozen=True, kw_only=True):
    span: Span
    step_s: Seconds
    work_s: Figure
    """The time for a step without the waits for other ranks, so when it arrives at a collective."""
    input_s: Seconds | None = None
    """The part of that spent waiting for data."""
    coarse: bool = False
    """Single steps were not seen, so occasional work, such as saving, is included."""


class Data(Struct, frozen=True, kw_only=True):
    samples: Count | None = None
    elements: Count | None = None
    are_tokens: bool = False
    """The elements are those that the script gave to ``stallwatch.step``."""
    input_s: Seconds | None = None
    compute_s: Seconds | None = None
    loaders: Annotated[tuple[Loader, ...], Meta(max_length=16)] = ()
    """The training loop's comes first."""
    step_site: Text | None = None
    step_rhythms: Annotated[tuple[SyncPattern, ...], Meta(max_length=8)] = ()
    """Among the calls of ``stallwatch.step``, where no loader has any."""
    splits_model: bool = False
    """It exchanges messages or activations, as pipeline and tensor parallel ranks do."""
    load: Load | None = None
    timing: Timing | None = None
    libraries: Annotated[tuple[Text, ...], Meta(max_length=8)] = ()
    """A file of each package on the path of its busiest call, outermost first."""
