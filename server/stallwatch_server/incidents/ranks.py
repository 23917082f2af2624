"""Turns a rank's report into its row of the job document."""

from stallwatch_agent.wire.data import Data
from stallwatch_agent.wire.ledger import Ledger
from stallwatch_agent.wire.report import RankReport
from stallwatch_server.diagnosis.model import Rank
from stallwatch_server.document.model import PassRow, RankRow, RankState

_RANKS_WITH_PASSES = 256
"""In a larger job they would be most of the document."""


def rank_state(report: RankReport) -> RankState:
    if report.failure or report.status:
        return "failed"
    if report.stage == "exited":
        return "exited"
    if report.stopped:
        return "stopped"
    if report.stage in ("starting", "joining"):
        return "starting"
    if report.stage != "running":
        return "exiting"
    return "waiting" if report.waiting else "running"


def rank_row(rank: Rank, furthest: int) -> RankRow:
    report, data = rank.report, rank.report.data
    loader = data.loaders[0] if data and data.loaders else None
    waits_in, where = _first_wait(rank.ledger)
    return RankRow(
        rank=report.rank,
        host=rank.node.host,
        pid=report.pid,
        state=rank_state(report),
        steps=report.steps,
        lag=furthest - report.steps,
        waited_seconds=round(report.waited_s, 3),
        waited_share=report.waited_share,
        background_waited_seconds=report.background_waited_s or None,
        quiet_seconds=round(report.quiet_s, 1),
        waits_in=waits_in,
        where=where,
        phase=report.phase,
        age_seconds=round(max(report.age_s - report.exited_s, 0), 1),
        samples=data.samples if data else None,
        tokens=data.elements if data and data.are_tokens else None,
        elements=data.elements if data and not data.are_tokens else None,
        input_seconds=data.input_s if data else None,
        compute_seconds=data.compute_s if data else None,
        epoch=loader.epoch if loader else None,
        batches=loader.batches if loader else None,
        length=loader.length if loader else None,
        passes=_passes(data) if data and report.world_size <= _RANKS_WITH_PASSES else [],
    )


def _passes(data: Data) -> list[PassRow]:
    return [
        PassRow(
            where=loader.site.where,
            epoch=each.epoch,
            length=each.length,
            batches=each.batches,
            exhausted=each.exhausted,
            samples=each.samples or None,
            elements=each.elements or None,
            input_seconds=each.input_s,
            compute_seconds=each.compute_s,
        )
        for loader in data.loaders
        for each in loader.passes
    ]


def _first_wait(ledger: Ledger | None) -> tuple[str | None, str | None]:
    if ledger is None:
        return None, None
    for thread in sorted(ledger.threads, key=lambda thread: not thread.main):
        for wait in thread.waits:
            call = ledger.calls[wait.call]
            return f'{call.op} "{wait.name}"' if wait.name else call.op, call.site.where
    return None, None
