"""What a node's sources have found out about the node as a whole."""

from typing import Annotated

from msgspec import Meta

from stallwatch_agent.wire.base import Name, Seconds, Struct, Text
from stallwatch_agent.wire.hardware import Driver, Gpu, Port
from stallwatch_agent.wire.nccl import RasRank

MAX_DEVICES = 64


class Reading(Struct, frozen=True):
    name: Name
    value: float
    of: Name = ""
    """The device or mount that it is about, if it is not about the whole node."""


class SourceEvidence(Struct, frozen=True, kw_only=True):
    """The answer of one source."""

    readings: Annotated[tuple[Reading, ...], Meta(max_length=256)] | None = None
    gpus: Annotated[tuple[Gpu, ...], Meta(max_length=MAX_DEVICES)] = ()
    driver: Driver | None = None
    ports: Annotated[tuple[Port, ...], Meta(max_length=MAX_DEVICES)] = ()
    ras: Annotated[tuple[RasRank, ...], Meta(max_length=64)] | None = None
    unseen: Text = ""
    """Why there is nothing: the source is off, has failed or is late."""
    age_s: Seconds = 0.0
