"""What one wait needs in order to end."""

from dataclasses import dataclass, field

from stallwatch_server.diagnosis.waits.cohorts import Ranks


@dataclass(eq=False)
class Gate:
    absent: Ranks = field(default_factory=dict)
    """Those that have not submitted their part."""
    any_of: bool = False
    """One of them is enough."""
    unwatched: bool = False
    """It also needs, or can be opened by, ranks of which nothing is known."""
    sure: bool = True
    """False where the wait might end without the absent ones."""

    @property
    def is_open(self) -> bool:
        return not self.absent and not self.unwatched
