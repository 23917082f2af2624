"""What a saved log says about a stall. Its size does not depend on the log's."""

from typing import Literal

from stallwatch_agent.wire.base import Struct
from stallwatch_agent.wire.process import Frame

Wording = Literal["ready by tensor", "missing by tensor", "missing by rank"]
Trouble = Literal["timeout", "mismatch", "lost peer", "pending", "idle", "crash", "interrupted"]
Charge = Literal[
    "monitored barrier", "no answer", "mismatch", "never enqueued", "no communicator",
    "barrier", "shutdown", "joining", "no heartbeat", "no leader",
]  # fmt: skip


class Listing(Struct, frozen=True, kw_only=True):
    """Ranks that one of Horovod's warnings lists with the same tensors."""

    ranks: tuple[int, ...]
    tensors: tuple[str, ...]
    cut: bool = False
    """More tensors may follow, whose names sort after these."""


class StallWarning(Struct, frozen=True, kw_only=True):
    """One of Horovod's warnings, with its unchanged repeats."""

    wording: Wording
    listings: tuple[Listing, ...]
    line: int
    last_line: int
    repeats: int = 1
    time: str | None = None
    """As the log gives it, in an unknown zone."""
    span_s: float = 0.0
    """From the first of the repeats to the last."""
    follows_s: float | None = None
    """The time since the warning before, if this one can be about the same stall."""
    threshold_s: int | None = None
    shutdown: bool = False


class RankError(Struct, frozen=True, kw_only=True):
    """What one rank said about itself when the job broke."""

    rank: int | None
    trouble: Trouble
    line: int
    operation: str | None = None
    """The collective, or for a crash the exception or signal."""
    sequence: int | None = None
    size: str | None = None
    """Only where all ranks must agree on it."""
    dtype: str | None = None
    stack: tuple[Frame, ...] = ()
    """Innermost frame first."""
    timeout_s: float | None = None
    group: str | None = None
    member: int | None = None
    """Its number within that group."""
    enqueued: int | None = None
    completed: int | None = None

    @property
    def where(self) -> str | None:
        return next((frame.where for frame in self.stack if frame.user), None)


class Accusation(Struct, frozen=True, kw_only=True):
    """A message that names other ranks than its writer's. It may have been cut before the names."""

    charge: Charge
    ranks: tuple[int, ...]
    line: int
    subject: str = ""
    """The barrier, collective or address that it is about."""
    arrived: tuple[int, int] | None = None
    """How many had come, of how many."""


class FailedAttempt(Struct, frozen=True, kw_only=True):
    """The errors with which one attempt of a job ended."""

    errors: tuple[RankError, ...]
    line: int
    last_line: int
    accusations: tuple[Accusation, ...] = ()
    first_exit: int | None = None
    """The rank that torchrun calls the root cause."""


class LogReport(Struct, frozen=True, kw_only=True):
    lines: int
    warnings: tuple[StallWarning, ...] = ()
    failures: tuple[FailedAttempt, ...] = ()
    left_out: int = 0
    """Warnings and failures from the middle of a long history."""
    ranks_seen: tuple[int, ...] = ()
    """Those that wrote near the log's start or near an error."""
    least_world_size: int = 0
    hides_repeats: bool = False
    """The log stands one line for many ranks' lines, so nobody's silence means anything."""
    hosts: tuple[tuple[int, str], ...] = ()
    notes: tuple[str, ...] = ()
    """What could not be read."""
