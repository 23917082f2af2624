"""Whose fault an incident is, and so which receivers are to hear of it."""

from fnmatch import fnmatchcase

from stallwatch_server.config.settings import ReceiverSettings, Route
from stallwatch_server.document.model import Incident, JobSummary

MACHINE_KINDS = frozenset({"node_lost", "transport_stall"})
AMBIGUOUS_KINDS = frozenset({"straggler"})
"""A slow node and slow code look alike."""
PROGRAM_KINDS = frozenset(
    {"uneven_batches", "imbalanced_shards", "duplicate_data", "step_drift", "collective_mismatch"}
)
"""No host is to blame for these."""


def _matches(route: Route, job: JobSummary, incident: Incident) -> bool:
    named = (
        (route.jobs, job.name),
        (route.users, job.user),
        (route.partitions, job.partition),
        (route.accounts, job.account),
    )
    return (
        incident.severity in route.severities
        and (not route.kinds or incident.kind in route.kinds)
        and all(
            not patterns or any(fnmatchcase(value or "", pattern) for pattern in patterns)
            for patterns, value in named
        )
    )


def choose_receivers(
    routes: dict[str, ReceiverSettings], job: JobSummary, incident: Incident, escalate: bool
) -> list[str]:
    """With ``escalate``, the operators hear of it whosever fault it is."""
    audiences = {"all", "operators" if incident.kind in MACHINE_KINDS else "owner"}
    if escalate or incident.kind in AMBIGUOUS_KINDS:
        audiences.add("operators")
    matching = [name for name, route in routes.items() if _matches(route, job, incident)]
    chosen = [name for name in matching if routes[name].audience in audiences]
    # Better the wrong person than nobody.
    return chosen or (matching if incident.severity == "page" else [])
