"""What every conclusion from a log has in common."""

from collections.abc import Iterable

from stallwatch_server.diagnosis.model import Evidence, Finding, Kind

SAME_BATCHES = (
    "give every rank the same number of batches, or end the loop with {join}. If the counts are "
    "equal, look for a collective that only some ranks call."
)
SAME_ORDER = (
    "make every rank call the same collectives in the same order. Look for one under a condition "
    "on the rank or its data, and for loaders of different lengths."
)
LOOK_AT = (
    "read the last output of {ranks}. While the job still hangs, `stallwatch inspect PID` shows "
    "the line that holds it; next time, start it with `stallwatch run`."
)


def likely(
    kind: Kind,
    suspects: Iterable[int],
    involved: Iterable[int],
    summary: str,
    advice: str,
    evidence: Iterable[Evidence],
) -> Finding:
    """Never proven: a log shows neither all ranks nor what they did afterwards."""
    ranks = set(suspects)
    return Finding(
        kind=kind,
        severity="page",
        certainty="likely",
        ranks=tuple(sorted(ranks)),
        waiting=tuple(sorted(set(involved) - ranks)),
        summary=summary,
        advice=advice,
        evidence=tuple(
            sorted(evidence, key=lambda line: (ranks.isdisjoint(line.ranks), line.ranks))
        ),
    )
