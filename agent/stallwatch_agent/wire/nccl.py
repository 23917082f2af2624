"""What NCCL itself says. Ranks here are numbered within their communicator."""

from typing import Annotated

from msgspec import Meta

from stallwatch_agent.wire.base import Count, Name, RankNumber, Struct, WorldSize

MAX_COMMUNICATORS = 64


class Operation(Struct, frozen=True, array_like=True):
    op: Name
    number: Count
    """From 1, among the collectives, or among the messages to or from its peer; 0 if unknown."""
    bytes: Count
    peer: RankNumber
    """Or the root."""
    has_started: bool

    @property
    def is_message(self) -> bool:
        return self.op in ("send", "recv")


class Peer(Struct, frozen=True, array_like=True):
    rank: RankNumber
    sends: Count
    receives: Count
    steps_sent: Count
    """The pieces of data that the network has taken for this peer."""
    steps_awaited: Count
    steps_received: Count


class Communicator(Struct, frozen=True, kw_only=True):
    """One member's view, from the profiler plugin."""

    id: Name
    size: WorldSize
    rank: RankNumber
    collectives: Count = 0
    """How many it has enqueued."""
    pending: Annotated[tuple[Operation, ...], Meta(max_length=64)] = ()
    """What its oldest unfinished kernel has yet to do."""
    is_hidden: bool = False
    """A kernel runs, but its operations are not known."""
    recent: Annotated[tuple[Operation, ...], Meta(max_length=64)] = ()
    """The collectives up to that kernel's, latest first."""
    peers: Annotated[tuple[Peer, ...], Meta(max_length=256)] = ()

    @property
    def has_begun(self) -> bool:
        return self.is_hidden or any(each.has_started for each in self.pending)


class RasRank(Struct, frozen=True):
    """A process that RAS has found in trouble."""

    state: Name
    """``dead``, ``silent``, ``joining`` or ``failed``."""
    rank: RankNumber
    size: WorldSize
    address: Name
    pid: Count
