"""Counts the pages that each host may have caused, and tells a repeat offender from bad luck."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

from stallwatch_server.diagnosis.model import MAY_BE_THE_HOST, FaultIn
from stallwatch_server.document.listings import Host, HostFault
from stallwatch_server.document.model import Incident, JobSummary

_ONE_EPISODE = timedelta(minutes=10)
_BY_CHANCE = 0.02
"""Bad luck makes an offender of at most this share of sound hosts."""
_UNSEEN_EPISODES = 0.5
"""Added to those of the other hosts, so that a fleet with none yet is not taken to be flawless."""


class UsersPage(NamedTuple):
    id: str
    user: str
    job_id: str
    kind: str
    fault_in: FaultIn
    hosts: list[str]
    opened_at: datetime

    @classmethod
    def of(cls, user: str, one: Incident) -> "UsersPage":
        return cls(one.id, user, one.job_id, one.kind, one.fault_in, one.hosts, one.opened_at)


def hosts_under(jobs: Iterable[JobSummary]) -> int:
    named, largest = set(), 0
    for job in jobs:
        named.update(job.hosts)
        largest = max(largest, job.nodes)
    return max(len(named), largest)


def _episodes(pages: list[UsersPage]) -> int:
    """Count once a fault that hits several jobs, or that one user meets for no known cause."""
    count, latest, unexplained = 0, None, set()
    for page in pages:
        if page.fault_in == "unknown":
            if (page.user, page.kind) in unexplained:
                continue
            unexplained.add((page.user, page.kind))
        if latest is None or page.opened_at - latest > _ONE_EPISODE:
            count, latest = count + 1, page.opened_at
    return count


def _chance(episodes: int, usual: float) -> float:
    """That of at least so many, where they come at random and ``usual`` is their mean."""
    terms = (k * math.log(usual) - usual - math.lgamma(k + 1) for k in range(episodes))
    return max(1 - sum(map(math.exp, terms)), 0.0)


def rank_offenders(pages: Iterable[UsersPage], fleet: int) -> list[Host]:
    by_host: defaultdict[str, list[UsersPage]] = defaultdict(list)
    for page in sorted(pages, key=lambda each: each.opened_at):
        for host in page.hosts:
            by_host[host].append(page)
    suspect = {
        host: [page for page in found if page.fault_in in MAY_BE_THE_HOST]
        for host, found in by_host.items()
    }
    episodes = {host: _episodes(found) for host, found in suspect.items()}
    total, others = sum(episodes.values()), max(fleet - 1, len(by_host) - 1, 1)
    hosts = []
    for host, found in by_host.items():
        chance = _chance(episodes[host], (total - episodes[host] + _UNSEEN_EPISODES) / others)
        faults = [page for page in found if page.fault_in == "machine"]
        latest = [HostFault(incident=p.id, job_id=p.job_id, kind=p.kind) for p in faults[-1:]]
        hosts.append(
            Host(
                host=host,
                incidents=len(found),
                suspect=len(suspect[host]),
                faults=len(faults),
                episodes=episodes[host],
                chance=float(f"{chance:.2g}"),
                is_repeat_offender=episodes[host] > 1 and chance < _BY_CHANCE,
                jobs=len({page.job_id for page in found}),
                kinds=dict(Counter(page.kind for page in found).most_common()),
                last_at=found[-1].opened_at,
                last_fault=next(iter(latest), None),
            )
        )
    return sorted(hosts, key=lambda h: (not h.is_repeat_offender, -h.suspect, -h.jobs, h.host))
