"""Faults in how the data is shared out."""

from stallwatch_server.diagnosis.model import Finding, Job, Options


def find_data_faults(job: Job, now: float, options: Options) -> list[Finding]:
    return []
