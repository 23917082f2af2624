"""From a record's loader counters to the figures that a report carries."""

from stallwatch_agent.records.reader import RecordReader
from stallwatch_agent.wire.data import Data


class DataWatch:
    """One per record. ``update`` is called whenever the record has changed."""

    def __init__(self, record: RecordReader) -> None:
        self._record = record

    def update(self, now: float) -> None:
        pass

    def batches(self) -> int:
        """In all passes of the busiest loader: the steps of a job that has no better count."""
        return 0

    def report(self) -> Data | None:
        return None

    def is_news(self) -> bool:
        """Whether something has happened since ``report`` that the server should hear at once."""
        return False
