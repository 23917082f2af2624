"""Pages that are held back for a while. An incident that outlasts its silence pages then."""

import time
from datetime import datetime

from stallwatch_server.config.clock import utc_now
from stallwatch_server.document.model import Incident, JobSummary, Kind, Model
from stallwatch_server.store.journal import Journal


class Silence(Model):
    """It covers the incidents that match all that it names. A stored format."""

    id: str
    job: str | None = None
    host: str | None = None
    kind: Kind | None = None
    user: str | None = None
    """Set where users silence their own jobs, which does not hold back the operators' pages."""
    reason: str = ""
    created_by: str
    until: datetime

    def covers(self, job: JobSummary, incident: Incident) -> bool:
        return (
            self.job in (None, job.id)
            and self.user in (None, job.user)
            and self.kind in (None, incident.kind)
            and (self.host is None or self.host in incident.hosts)
        )


def _end(silence: Silence) -> float:
    return time.monotonic() + (silence.until - utc_now()).total_seconds()


class Silences:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._by_id: dict[str, Silence] = {}
        self._ends: dict[str, float] = {}
        """On the monotonic clock, or setting the other back would hold pages for as long."""
        self.edits = 0

    def load(self, bodies: list[str], replace: bool = False) -> None:
        stored = {silence.id: silence for silence in map(Silence.model_validate_json, bodies)}
        self._by_id = stored if replace else stored | self._by_id
        self._ends = {key: self._ends.get(key) or _end(one) for key, one in self._by_id.items()}

    def add(self, silence: Silence) -> None:
        self.edits += 1
        self._by_id[silence.id], self._ends[silence.id] = silence, _end(silence)
        self._journal.put("silences", silence.id, {"body": silence.model_dump_json()})

    def remove(self, silence: Silence) -> None:
        self.edits += 1
        del self._by_id[silence.id], self._ends[silence.id]
        self._journal.put("silences", silence.id, None)

    def current(self, at: datetime) -> list[Silence]:
        now = time.monotonic()
        for silence in list(self._by_id.values()):
            if silence.until <= at or self._ends[silence.id] <= now:
                self.remove(silence)
        return list(self._by_id.values())
