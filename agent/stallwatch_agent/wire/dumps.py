"""What one rank's Flight Recorder dump says about a stall."""

from typing import Literal

from stallwatch_agent.wire.base import Struct
from stallwatch_agent.wire.process import Frame


class Operation(Struct, frozen=True, kw_only=True, eq=False):
    """Equal ones are one object, whichever ranks recorded them."""

    name: str
    shape: str | None = None
    dtype: str | None = None
    """This and the shape only where all ranks must agree on them."""
    stack: tuple[Frame, ...] = ()
    """Innermost frame first."""
    peer: int | None = None
    """The other end of a message, numbered within the group."""


class GroupHistory(Struct, frozen=True, kw_only=True):
    description: str
    members: tuple[int, ...]
    """Empty if the dump does not say."""
    collectives: dict[int, Operation]
    """By sequence number. The oldest may have been overwritten."""
    last: int = 0
    """The number of the latest one enqueued."""


class Position(Struct, frozen=True, kw_only=True):
    """A rank's first pending operation, or else its latest."""

    group: str
    sequence: int
    operation: Operation
    state: Literal["pending", "completed", "ended"]
    """Gloo records that an operation has ended, but not whether by success or by timeout."""


class Dump(Struct, frozen=True, kw_only=True):
    rank: int
    groups: dict[str, GroupHistory]
    position: Position | None
    is_whole: bool
    """Nothing was overwritten or left out, so a group that it lacks was never used."""


class DumpReport(Struct, frozen=True, kw_only=True):
    dumps: tuple[Dump, ...]
    unreadable: tuple[int, ...] = ()
    """Ranks whose file is there, but damaged."""
    notes: tuple[str, ...] = ()
