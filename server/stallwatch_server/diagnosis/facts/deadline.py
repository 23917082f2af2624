"""Finds when the framework itself will give up on a wait, and so end the job."""

from stallwatch_server.diagnosis import profiles
from stallwatch_server.diagnosis.facts.usual import UsualPauses
from stallwatch_server.diagnosis.facts.wait_graph import WaitGraph
from stallwatch_server.diagnosis.model import Job
from stallwatch_server.diagnosis.policy import Deadline


def find_deadline(job: Job, graph: WaitGraph, usual: UsualPauses) -> Deadline | None:
    absent = (rank for cohort in graph.cohorts.all if not cohort.waits for rank in cohort.ranks)
    survived_s = max((usual.lasted_s(rank.report) for rank in absent), default=0.0)
    found = []
    for cohort in graph.waiters:
        group = cohort.index.group_of(cohort.index.call_of(cohort.index.main.waits[0]))
        timeout_s = job.info.options.shutdown_after if group.pairing == "name" else group.timeout_s
        if timeout_s:
            waited_s = max(rank.report.silent_s for rank in cohort.ranks)
            found.append(Deadline(timeout_s, waited_s, survived_s, profiles.fix("timeout")))
    return min(found, key=lambda deadline: deadline.pages_in_s, default=None)
