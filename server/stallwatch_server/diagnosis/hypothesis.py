"""What facts hand to rules, and rules to the policy."""

from dataclasses import dataclass
from typing import Literal

from stallwatch_server.diagnosis.model import STALL, Evidence, FaultIn, Rank

Outlook = Literal["fatal", "idle", "waiting", "queued", "working", "harmless"]
"""What the evidence says of how things will go on. The policy turns it into a time to page.

``fatal`` will not mend itself. An ``idle`` rank was seen to do nothing. Of ``waiting`` ranks only
their counters are known. Ranks that wait for what is ``queued`` on a GPU may be healthy, and
``working`` ones probably are. ``harmless`` is worth a notice.
"""

Line = tuple[str, str | None]
"""What happens, and at which line of the source."""


class Proof:
    """Shows that the job cannot go on. Only the wait graph and the analysis of exits make one."""


@dataclass(frozen=True, kw_only=True)
class Situation:
    """A state of the job that the facts show, and that a rule is asked to explain."""

    ranks: tuple[int, ...] = ()
    """Those that it is about."""
    waiting: tuple[int, ...] = ()
    """Those that are held up. The ranks that a rule blames are taken out."""
    evidence: tuple[Evidence, ...] = ()
    """Shown after the rule's own."""
    stalled_s: float | None = None
    lasted_s: float | None = None
    """For how long it has held, if that is not ``stalled_s``."""
    outlook: Outlook | None = None
    grace_s: float = 0.0
    """A healthy job may stay in it for this long."""
    proof: Proof | None = None


@dataclass(frozen=True, kw_only=True)
class Hypothesis:
    """A rule's explanation. How sure it is, and whether it pages, is the policy's to say."""

    ranks: tuple[int, ...]
    summary: str
    advice: str
    evidence: tuple[Evidence, ...] = ()
    waiting: tuple[int, ...] = ()
    outlook: Outlook | None = None
    grace_s: float = 0.0
    lasted_s: float | None = None
    cost: float | None = None
    """The share of the job's time that is lost, where that decides whether it pages."""
    is_forecast: bool = False
    cause_is_guess: bool = False
    """The facts suggest this cause and do not show it, even where they prove the stall."""
    fault_in: FaultIn | None = None
    """By default that of its rule."""
    overrules: bool = False
    """It rests on more than the situation does, so its outlook alone counts."""
    topic: str = STALL
    fingerprint: str = ""
    kind: str = ""
    """The name of its rule, which the engine fills in."""


@dataclass(frozen=True)
class Stall:
    """A situation with its explanation. What is known of the machines may give a better one."""

    situation: Situation
    found: Hypothesis

    @property
    def is_the_jobs_doing(self) -> bool:
        """Its ranks have parted or finished, which no machine brings about."""
        return self.found.kind in ("uneven_batches", "collective_mismatch", "exit_hang")


@dataclass(frozen=True, slots=True, kw_only=True)
class Cause:
    """A rule's explanation of one rank that holds the job up."""

    state: str
    """Follows "rank 2 is" or "ranks 0-1 are". It holds no figures, so that it stays the same."""
    lines: tuple[Line, ...]
    """The first holds the line to look at."""
    advice: str
    lasted_s: float
    outlook: Outlook = "idle"
    self_inflicted: bool = False
    """It cannot be waiting for another rank's work."""
    fault_in: FaultIn | None = None
    may_pass: bool = False
    """It idles on a clock, a disk or a peer, as a healthy step or a long phase might."""
    nap_s: float = 0.0
    """The length of the sleep that it is in."""
    grace_s: float = 0.0
    remark: str = ""
    """Ends the summary."""
    overdue: "Cause | None" = None
    """What to call it once it has worked for too long."""
    kind: str = ""


Explained = tuple[Rank, Cause]
