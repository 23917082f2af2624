"""Chooses the receivers of an incident, by whose fault it is."""

from stallwatch_server.diagnosis.kinds import kinds
from stallwatch_server.document.model import Incident, JobSummary
from stallwatch_server.paging.receivers import Receiver


def choose_receivers(
    receivers: dict[str, Receiver], job: JobSummary, incident: Incident, escalate: bool
) -> list[str]:
    """Name those of the right audience. With ``escalate``, that includes the operators."""
    kind = kinds().get(incident.kind)
    audiences = {"all", "operators" if incident.fault_in == "machine" else "owner"}
    if escalate or (kind and kind.may_be_the_machine and incident.fault_in == "unknown"):
        audiences.add("operators")
    matching = [name for name, receiver in receivers.items() if receiver.matches(job, incident)]
    chosen = [name for name in matching if receivers[name].audience in audiences]
    # Better the wrong person than nobody.
    return chosen or (matching if incident.severity == "page" else [])
