"""The state of a node's GPUs, and of its ports on InfiniBand or RoCE."""

from typing import Annotated

from msgspec import Meta

from stallwatch_agent.wire.base import Count, Name, Seconds, Struct

Share = Annotated[float, Meta(ge=0, le=1)]


class GpuError(Struct, frozen=True):
    kind: Name
    """``xid``, ``lost``, ``needs_reset``, ``advice``, ``memory``, ``remap_pending``,
    ``remap_failed``, ``link_down`` or ``link_errors``."""
    code: Count = 0
    """The Xid, the driver's recovery action or the NVLink."""
    count: Count = 1
    age_s: Seconds = 0.0
    """Since it began, or was last counted."""
    was_there: bool = False
    """Before the job came."""


class Gpu(Struct, frozen=True, kw_only=True):
    index: Count
    """As ``nvidia-smi`` numbers it."""
    uuid: Name
    bus: Name = ""
    pids: Annotated[tuple[Count, ...], Meta(max_length=1024)] = ()
    """Of the ranks on it."""
    errors: Annotated[tuple[GpuError, ...], Meta(max_length=64)] = ()
    celsius: Count | None = None
    utilization: Share | None = None
    idle_s: Seconds = 0.0
    """For how long it has run no kernel."""
    throttled: Share | None = None
    """For how much of the last half minute heat or power has held its clocks down."""
    throttled_by: Count = 0
    """NVML's clock event reasons in that time."""


class Driver(Struct, frozen=True):
    """A call into the GPU driver that has not returned."""

    silent_s: Seconds
    asked_about: Name = ""
    """The UUID of a GPU."""


class Tally(Struct, frozen=True, array_like=True):
    count: Count
    """Since the job came."""
    age_s: Seconds
    """Since it last grew."""


class Port(Struct, frozen=True, kw_only=True):
    """One that has been up while the job ran."""

    name: Name
    is_down: bool = False
    flaps: Tally | None = None
    errors: Tally | None = None
    """Of its own link."""
    retries: Tally | None = None
    """Packets dropped or unanswered, for which any part of the way may be at fault."""
    bytes_per_s: Count | None = None
