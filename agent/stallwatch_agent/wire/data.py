"""What a rank has read from its input."""

from stallwatch_agent.wire.base import Count, Struct
from stallwatch_agent.wire.ledger import Site


class Loader(Struct, frozen=True, kw_only=True):
    """One loop over batches."""

    site: Site
    length: Count | None = None
    epoch: Count = 0
    """Passes begun, so the first is 1."""
    batches: Count = 0
    """Handed out in this pass."""
    exhausted: bool = False


class Data(Struct, frozen=True, kw_only=True):
    samples: Count | None = None
    loaders: tuple[Loader, ...] = ()
