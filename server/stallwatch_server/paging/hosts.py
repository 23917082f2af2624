"""Finds the jobs that stall on the same host."""

from collections import defaultdict

from stallwatch_server.diagnosis.model import CONTACT, MAY_BE_THE_HOST
from stallwatch_server.incidents.record import IncidentRecord

_HOSTS_GROUPED = 16
"""A page that blames more hosts than this says nothing about any of them."""


class HostIndex:
    def __init__(self) -> None:
        self._hosts: dict[str, list[str]] = {}
        self._records: dict[str, dict[str, IncidentRecord]] = defaultdict(dict)

    def neighbours(self, record: IncidentRecord) -> list[IncidentRecord]:
        """Enter an open incident, and return other jobs' pages that blame one of its hosts."""
        incident = record.incident
        self.remove(incident.id)
        is_telling = record.is_page and len(incident.hosts) <= _HOSTS_GROUPED
        is_suspect = incident.fault_in in MAY_BE_THE_HOST
        if not (is_telling and is_suspect) or CONTACT in record.topics:
            return []
        self._hosts[incident.id] = incident.hosts
        found: dict[str, IncidentRecord] = {}
        for host in incident.hosts:
            self._records[host][incident.id] = record
            found |= self._records[host]
        return [other for other in found.values() if other.incident.job_id != incident.job_id]

    def remove(self, incident_id: str) -> None:
        for host in self._hosts.pop(incident_id, ()):
            del self._records[host][incident_id]
            if not self._records[host]:
                del self._records[host]
