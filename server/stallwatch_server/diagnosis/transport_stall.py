"""Every rank that can be seen has submitted its part, and nothing completes."""

from dataclasses import replace

from stallwatch_server.diagnosis.absence.timing import Timing
from stallwatch_server.diagnosis.divergence.mismatch import find_mismatch
from stallwatch_server.diagnosis.divergence.parting import cannot_pair
from stallwatch_server.diagnosis.divergence.sides import positions, waiting_side
from stallwatch_server.diagnosis.divergence.uneven import find_uneven_batches
from stallwatch_server.diagnosis.model import Finding, Job, Rank
from stallwatch_server.diagnosis.waits.cohorts import Cohort, numbers_of
from stallwatch_server.diagnosis.waits.graph import WaitGraph

_FLOWING_BYTES_PER_S = 100_000


def works_inside(cohort: Cohort, rank: Rank) -> bool:
    """Its call has all that it needs, and computes or unpickles. Waiting releases the GIL."""
    if all(cohort.book.call_of(wait).computes for wait in cohort.book.main.waits):
        return True
    process = rank.report.process
    main = next((thread for thread in process.threads if thread.main), None) if process else None
    call = cohort.book.call_of(cohort.book.main.waits[0])
    if main is None or not call.blocking:
        return False
    innermost = main.stack[0] if main.stack else None
    is_called_back = innermost is not None and innermost.user and innermost.where != call.site.where
    return main.holds_gil or is_called_back


def find_transport_stall(
    job: Job, graph: WaitGraph, timing: Timing, peers_silent_s: float
) -> Finding | None:
    ranks = [rank for cohort in graph.waiters for rank in cohort.ranks]
    stalled_s = min(peers_silent_s, *(rank.report.silent_s for rank in ranks))
    if stalled_s < timing.notice_s:
        return None
    waiting = numbers_of(graph.waiters)
    sides = [waiting_side(cohort) for cohort in graph.waiters]
    gates = [gate for cohort in graph.waiters for gate in graph.closed_gates(cohort)]
    patience_s = timing.stall_s
    finding = Finding(
        kind="transport_stall",
        severity="notice",
        certainty="likely",
        ranks=(),
        summary="Every rank has submitted its part, and nothing completes.",
        advice="look at the network between the nodes: links, firewalls, the interface that the "
        "framework chose. With GPUs, look for Xid errors in `dmesg`.",
        evidence=tuple(positions(sides)),
    )
    if any(gate.unwatched for gate in gates) or any(r.report.blind for r in job.ranks.values()):
        patience_s = timing.busy_s
        finding = replace(
            finding,
            summary="The watched ranks wait for something that is not watched, "
            "and which may well be working.",
            advice="run `stallwatch doctor` under the same launcher to see what is not watched.",
        )
    elif any(_is_flowing(rank) for rank in ranks):
        patience_s = timing.busy_s
        finding = replace(finding, summary="Data is still flowing, but the operation is slow.")
    elif cannot_pair(sides):
        finding = find_uneven_batches(sides) or find_mismatch(sides)
    elif all(rank.report.operations == 1 for rank in ranks):
        patience_s = max(patience_s, timing.to_connect(ranks))
        summary = "Every rank is in its first operation, and they may still be connecting."
        finding = replace(finding, summary=summary)
    return replace(
        finding,
        severity="page" if stalled_s >= patience_s else "notice",
        certainty="likely",
        waiting=tuple(sorted(set(waiting).difference(finding.ranks))),
        stalled_s=stalled_s,
    )


def _is_flowing(rank: Rank) -> bool:
    process = rank.report.process
    return process is not None and process.transferred >= _FLOWING_BYTES_PER_S
