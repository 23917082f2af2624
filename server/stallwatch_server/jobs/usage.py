"""Holds the size of a job's reports against the limits."""

from stallwatch_agent.wire.report import Report
from stallwatch_server.config.errors import Refusal
from stallwatch_server.config.settings import Limits


class Usage:
    def __init__(self) -> None:
        self.nodes: dict[str, tuple[int, int]] = {}
        """The ranks and the bytes of each node's latest report, without its ledgers."""
        self.ranks = self._bytes = 0

    def check(self, report: Report, size: int, limits: Limits) -> None:
        """Raise ``Refusal`` if the report does not fit. ``size`` includes the others' ledgers."""
        old_ranks, old_bytes = self.nodes.get(report.node, (0, 0))
        claimed = max((rank.world_size for rank in report.ranks), default=0)
        if max(self.ranks + len(report.ranks) - old_ranks, claimed) > (
            most := limits.ranks_per_job
        ):
            raise Refusal(422, f"a job may have {most} ranks (limits.ranks_per_job)")
        if len(self.nodes) + (report.node not in self.nodes) > (most := limits.nodes_per_job):
            raise Refusal(422, f"a job may have {most} nodes (limits.nodes_per_job)")
        if self._bytes - old_bytes + size > (most := limits.job_bytes):
            raise Refusal(413, f"a job's reports may fill {most} bytes (limits.job_bytes)")

    def add(self, report: Report, size: int) -> None:
        old_ranks, old_bytes = self.nodes.get(report.node, (0, 0))
        own_bytes = size - sum(map(len, report.ledgers))
        self.nodes[report.node] = len(report.ranks), own_bytes
        self.ranks += len(report.ranks) - old_ranks
        self._bytes += own_bytes - old_bytes
