"""Finds the jobs that stall on the same host."""

from collections import defaultdict

from stallwatch_server.diagnosis.model import CONTACT
from stallwatch_server.incidents.book import Record
from stallwatch_server.paging.routing import PROGRAM_KINDS

_HOSTS_GROUPED = 16
"""A page that blames more hosts than this says nothing about any of them."""


class HostIndex:
    def __init__(self) -> None:
        self._hosts: dict[str, list[str]] = {}
        self._records: dict[str, dict[str, Record]] = defaultdict(dict)

    def neighbours(self, record: Record) -> list[Record]:
        """Enter an open incident, and return other jobs' pages that blame one of its hosts."""
        incident = record.incident
        self.remove(incident.id)
        is_telling = incident.kind not in PROGRAM_KINDS and len(incident.hosts) <= _HOSTS_GROUPED
        if not (record.is_page and is_telling) or record.is_own_fault or CONTACT in record.topics:
            return []
        self._hosts[incident.id] = incident.hosts
        found: dict[str, Record] = {}
        for host in incident.hosts:
            self._records[host][incident.id] = record
            found |= self._records[host]
        return [other for other in found.values() if other.incident.job_id != incident.job_id]

    def remove(self, incident_id: str) -> None:
        for host in self._hosts.pop(incident_id, ()):
            del self._records[host][incident_id]
            if not self._records[host]:
                del self._records[host]
