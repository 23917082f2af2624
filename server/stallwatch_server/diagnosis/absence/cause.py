"""What one module concludes about one rank."""

from dataclasses import dataclass
from typing import Literal

from stallwatch_agent.wire.process import Process
from stallwatch_agent.wire.report import RankReport
from stallwatch_server.diagnosis.model import Kind

Patience = Literal["stall", "busy", "endless"]
"""It pages after ``stall_after``, after ``busy_after``, or never."""

Line = tuple[str, str | None]
"""What happens, and at which line."""


@dataclass(frozen=True, slots=True)
class Suspect:
    report: RankReport
    process: Process
    quiet_s: float
    idle_s: float
    """Since it or a relative last worked."""
    working: bool

    @property
    def script_ended(self) -> bool:
        return self.report.stage in ("script_ended", "finalizing")


@dataclass(frozen=True, slots=True, kw_only=True)
class Cause:
    kind: Kind
    state: str
    """Follows "rank 2 is" or "ranks 0-1 are". No figures, so that it stays the same."""
    lines: tuple[Line, ...]
    """The first holds the line to look at."""
    advice: str
    lasted_s: float
    patience: Patience = "stall"
    self_inflicted: bool = False
    """No other rank's work could be what it waits for."""
    may_pass: bool = False
    """It idles on a clock, a disk or a peer, as a healthy step or long phase might."""
    nap_s: float | None = None
    """The length of the sleep that it is in."""
    ends_within_s: float = 0.0
    """A wait of this sort is known to end unaided, within this time."""
    in_phase: bool = False
    """It is evaluating or preparing data, which it may not have done before."""
    overdue_kind: Kind | None = None
    """What it is to be called once patience has run out."""
    overdue_advice: str | None = None
