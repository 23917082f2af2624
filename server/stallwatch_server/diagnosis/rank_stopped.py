"""A rank is stopped, as by SIGSTOP, while others run."""

from stallwatch_server.diagnosis.absence.timing import Timing
from stallwatch_server.diagnosis.divergence.sides import positions, waiting_side
from stallwatch_server.diagnosis.model import Evidence, Finding, Job, Rank
from stallwatch_server.diagnosis.waits.cohorts import numbers_of
from stallwatch_server.diagnosis.waits.graph import WaitGraph
from stallwatch_server.text.words import agree, format_duration, name_ranks, sentence


def stopped_ranks(job: Job) -> list[Rank]:
    """After a pause of the whole job, a node's word from before its end says nothing."""
    return [r for r in job.ranks.values() if r.report.stopped and r.node.seen_at >= job.resumed_at]


def find_stopped_ranks(
    job: Job, stopped: list[Rank], graph: WaitGraph, timing: Timing
) -> Finding | None:
    stopped_s = max(min(r.report.stopped_s, r.node.seen_at - job.resumed_at) for r in stopped)
    if stopped_s < timing.notice_s:
        return None
    ranks = tuple(sorted(rank.number for rank in stopped))
    first = stopped[0]
    is_stalled = bool(graph.waiters)
    return Finding(
        kind="rank_stopped",
        severity="page"
        if stopped_s >= (timing.stall_s if is_stalled else timing.busy_s)
        else "notice",
        certainty="likely",
        ranks=ranks,
        waiting=numbers_of(graph.waiters),
        summary=sentence(
            f"{name_ranks(ranks)} {agree(ranks, 'is', 'are')} stopped by a signal "
            "while the rest of the job runs."
        ),
        advice=f"run `kill -CONT {first.report.pid}` on {first.node.host}. A rank also stops when "
        "it reads from the terminal in the background.",
        evidence=(
            Evidence(ranks, f"stopped for {format_duration(stopped_s)}"),
            *positions(map(waiting_side, graph.waiters)),
        ),
        stalled_s=stopped_s if is_stalled else None,
    )
