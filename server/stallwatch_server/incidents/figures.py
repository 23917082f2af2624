"""What a rank has read, and where its time has gone, as the job document gives it."""

from typing import Any

from stallwatch_agent.wire.report import RankReport
from stallwatch_server.document.model import PassRow

RANKS_WITH_PASSES = 256
"""In a larger job they would be most of the document."""


def data_columns(report: RankReport, with_passes: bool) -> dict[str, Any]:
    """Fields of a ``RankRow``. Those that were not observed are left out."""
    columns: dict[str, Any] = {"age_seconds": round(max(report.age_s - report.exited_s, 0), 1)}
    data = report.data
    if data is None:
        return columns
    columns |= {
        "samples": data.samples,
        "tokens" if data.are_tokens else "elements": data.elements,
        "input_seconds": data.input_s,
        "compute_seconds": data.compute_s,
    }
    if data.loaders:
        main = data.loaders[0]
        columns |= {"epoch": main.epoch, "batches": main.batches, "length": main.length}
    if with_passes:
        columns["passes"] = [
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
    return columns
