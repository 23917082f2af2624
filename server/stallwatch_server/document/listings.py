"""The lists that the API serves and the commands read."""

from datetime import datetime

from stallwatch_server.document.model import Incident, JobSummary, Model


class Page(Model):
    next: str | None
    complete: bool
    """False where the database was away, so that past entries are missing."""


class JobPage(Page):
    jobs: list[JobSummary]


class IncidentPage(Page):
    incidents: list[Incident]


class HostFault(Model):
    incident: str
    job_id: str
    kind: str


class Host(Model):
    host: str
    incidents: int
    suspect: int
    """Those of them that the host itself may have caused."""
    faults: int = 0
    """Those of these that the evidence puts down to a machine."""
    episodes: int = 0
    """The separate occasions among the suspect ones."""
    chance: float = 1.0
    """That a host as sound as the others has so many episodes."""
    is_repeat_offender: bool = False
    jobs: int
    kinds: dict[str, int]
    last_at: datetime
    last_fault: HostFault | None = None


class HostList(Model):
    nodes: list[Host]


class Silence(Model):
    """Holds back pages for the incidents that match all that it names. A stored format."""

    id: str
    job: str | None = None
    host: str | None = None
    kind: str | None = None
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


class SilenceList(Model):
    silences: list[Silence]
