"""Pages that are held back for a while. An incident that outlasts its silence pages then."""

from datetime import datetime

from stallwatch_server.diagnosis.model import Kind
from stallwatch_server.document import Incident, JobSummary, Model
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


class Silences:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._by_id: dict[str, Silence] = {}
        self.edits = 0

    def load(self, bodies: list[str], replace: bool = False) -> None:
        stored = {silence.id: silence for silence in map(Silence.model_validate_json, bodies)}
        self._by_id = stored if replace else stored | self._by_id

    def add(self, silence: Silence) -> None:
        self.edits += 1
        self._by_id[silence.id] = silence
        self._journal.put("silences", silence.id, {"body": silence.model_dump_json()})

    def remove(self, silence: Silence) -> None:
        self.edits += 1
        del self._by_id[silence.id]
        self._journal.put("silences", silence.id, None)

    def current(self, at: datetime) -> list[Silence]:
        for silence in [silence for silence in self._by_id.values() if silence.until <= at]:
            self.remove(silence)
        return list(self._by_id.values())
