"""Faults of a job's data that show while it still runs. Each module holds one rule."""

from stallwatch_server.diagnosis.data.drift import find_drift
from stallwatch_server.diagnosis.data.duplicates import find_duplicates
from stallwatch_server.diagnosis.data.imbalance import find_imbalance
from stallwatch_server.diagnosis.data.peers import Member, loops_of
from stallwatch_server.diagnosis.data.stragglers import find_stragglers
from stallwatch_server.diagnosis.data.uneven import find_uneven
from stallwatch_server.diagnosis.model import Finding, Job, Options

__all__ = ["find_data_faults"]


def find_data_faults(job: Job, now: float, options: Options) -> list[Finding]:
    """At most one finding for each topic, and none has the topic of a stall."""
    members = [Member(rank, rank.report.data) for rank in job.ranks.values() if rank.report.data]
    if not members:
        return []
    counts = None
    # After an elastic reset, the ranks count their batches from different starts.
    if not any(member.rank.report.generation for member in members):
        loops = loops_of(members, job.world_size)
        counts = find_uneven(loops) or find_drift(members, loops)
    imbalance = find_imbalance(members, job.world_size, options)
    stragglers = find_stragglers(members, job.world_size, options, imbalance)
    findings = [counts, imbalance, stragglers, *find_duplicates(members, job.world_size)]
    return [finding for finding in findings if finding]
