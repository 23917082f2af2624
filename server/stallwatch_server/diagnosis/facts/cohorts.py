"""Sorts ranks into cohorts that are in the same state, which keeps large jobs cheap to judge."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from stallwatch_agent.wire.ledger import Group, Ledger, Wait
from stallwatch_server.diagnosis.facts.device import host_waits
from stallwatch_server.diagnosis.facts.ledger_index import LedgerIndex
from stallwatch_server.diagnosis.model import Job, Rank
from stallwatch_server.diagnosis.policy.thresholds import has_settled

Condition = Literal["moving", "settled", "ended", "gone", "lost"]
"""A ``settled`` rank's ledger has stood still across two looks. One that has ``ended`` its
script may still run threads and exit handlers; one that is ``gone`` will never communicate again.
"""


@dataclass(eq=False)
class Cohort:
    index: LedgerIndex
    condition: Condition
    has_ledger: bool
    host_waits: bool = False
    """For its GPU. Otherwise it may yet submit more, whatever is pending there."""
    ranks: list[Rank] = field(default_factory=list)

    @property
    def waits(self) -> bool:
        """Whether its main thread waits. Other threads may listen all day."""
        return self.condition in ("settled", "ended") and bool(self.index.main.waits)

    @property
    def has_ended(self) -> bool:
        return self.condition in ("ended", "gone")

    def wait_for(self, waits: list[Wait]) -> None:
        self.index = self.index.waiting_for(waits)
        if self.condition == "gone":  # Not if it is closing its groups, and held up in that.
            self.condition = _condition(self.ranks[0], self.index)

    @property
    def numbers(self) -> list[int]:
        return [rank.number for rank in self.ranks]


Ranks = dict[Cohort, list[Rank]]
"""Some of the ranks of some cohorts."""


def _condition(rank: Rank, index: LedgerIndex) -> Condition:
    report = rank.report
    if report.stage in ("exited", "finalizing") or index.is_leaving:
        return "gone"
    if not has_settled(rank) or report.stopped or report.stage == "joining":
        return "moving"
    return "ended" if report.stage == "script_ended" else "settled"


class Cohorts:
    def __init__(self, job: Job, lost_nodes: Collection[str], mute_nodes: Collection[str]) -> None:
        """Ranks on ``mute_nodes`` are left out, as if they were not watched."""
        self.of: dict[int, Cohort] = {}
        self._ranks = job.ranks
        self._members: dict[str, tuple[Ranks, bool]] = {}
        indexes: dict[int, LedgerIndex] = {id(None): LedgerIndex(Ledger())}
        alike: dict[tuple[object, ...], Cohort] = {}
        for number, rank in job.ranks.items():
            if rank.node.id in mute_nodes:
                continue
            index = indexes.get(id(rank.ledger))
            if index is None:
                index = indexes[id(rank.ledger)] = LedgerIndex(rank.ledger or Ledger())
            condition = _condition(rank, index)
            if condition != "gone" and rank.node.id in lost_nodes:
                condition = "lost"
            # What has been sent to a rank is in the ledgers of others.
            on_gpu = rank.report.device is not None and host_waits(rank.report)
            key = (index, condition, on_gpu, number if index.waits_for_messages else None)
            cohort = alike.get(key)
            if cohort is None:
                cohort = alike[key] = Cohort(index, condition, rank.ledger is not None, on_gpu)
            cohort.ranks.append(rank)
            self.of[number] = cohort
        self.all = list(alike.values())

    def rank(self, number: int) -> Rank:
        return self._ranks[number]

    def members(self, group: Group) -> tuple[Ranks, bool]:
        """The watched members, and whether there are others."""
        if group.key not in self._members:
            found: Ranks = {}
            missing = 0
            for run in (range(*arguments) for arguments in group.members):
                # A claimed size must cost nothing.
                candidates = run if len(run) <= len(self.of) else self.of
                watched = [number for number in candidates if number in self.of and number in run]
                missing += len(run) - len(watched)
                for number in watched:
                    found.setdefault(self.of[number], []).append(self._ranks[number])
            self._members[group.key] = found, missing > 0
        return self._members[group.key]
