"""Quotes the error of a thread that failed shortly before a stall, such as one that prefetches."""

from collections import defaultdict
from dataclasses import replace

from stallwatch_agent.wire.report import Failure
from stallwatch_server.diagnosis.facts.exits import name_error, recent_thread_error
from stallwatch_server.diagnosis.hypothesis import Hypothesis
from stallwatch_server.diagnosis.model import Evidence, Job
from stallwatch_server.text.words import name_ranks

_ERRORS_QUOTED = 3
_IF_IT_WAITS = (
    "if it waits for that thread, mend the error, and have the thread hand its errors on."
)
_IF_IT_WENT_ON = (
    "if that thread had collectives left to make, mend the error, and let such errors end the "
    "job, as a future's result() does."
)


def with_dead_threads(found: Hypothesis, job: Job) -> Hypothesis:
    """Add such errors to a stall's evidence. One on a blamed rank is the first thing to mend."""
    alike: defaultdict[object, list[tuple[int, Failure]]] = defaultdict(list)
    for number, rank in job.ranks.items():
        if rank.report.thread_failure and (error := recent_thread_error(rank.report)):
            alike[error.type, error.where].append((number, error))
    blamed = set(found.ranks)
    for errors in list(alike.values())[:_ERRORS_QUOTED]:
        ranks, error = tuple(sorted(number for number, _ in errors)), errors[0][1]
        line = Evidence(ranks, name_error(error), error.where)
        # An error that the waiting ranks have survived is not what sets the blamed ones apart.
        if not blamed.issuperset(ranks):
            found = replace(found, evidence=(*found.evidence, line))
            continue
        at = f" at {error.where}" if error.where else ""
        advice = found.advice
        if found.outlook == "idle":
            advice = f"{_IF_IT_WAITS} Otherwise, {advice}"
        elif found.cause_is_guess:
            advice = f"{_IF_IT_WENT_ON} Otherwise, {advice}"
        found = replace(
            found,
            summary=f"{found.summary} Shortly before, {error.origin} of {name_ranks(ranks)} raised "
            f"{error.type}{at}.",
            advice=advice,
            evidence=(line, *found.evidence),
        )
    return found
