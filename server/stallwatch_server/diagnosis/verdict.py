"""The entry point of diagnosis."""

from stallwatch_server.diagnosis.model import Diagnosis, Job, Options


def diagnose(job: Job, now: float, options: Options) -> Diagnosis:
    raise NotImplementedError
