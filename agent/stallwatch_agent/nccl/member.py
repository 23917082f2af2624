"""Makes a rank of a process that only NCCL's plugin tells of."""

from collections.abc import Mapping

import msgspec

from stallwatch import _launch, _nccl
from stallwatch_agent.nccl.reader import NcclRecord
from stallwatch_agent.records.entries import RankFacts
from stallwatch_agent.wire.base import MAX_RANKS


def facts_without_probe(environment: Mapping[str, str]) -> RankFacts:
    place = _launch.identify(environment)
    return RankFacts(launched_as=place if place and place[1] <= MAX_RANKS else None)


class NcclMember:
    def __init__(self, record: NcclRecord, environment: Mapping[str, str]) -> None:
        self.record = record
        self.makes_a_rank = False
        """The probe sees no framework on this node."""
        self._ras_address = _nccl.ras_address(environment) if environment else ""
        self._place: tuple[int, int] | None = None
        self._completed: tuple[object, RankFacts] = None, RankFacts()

    def refresh(self) -> int:
        """Read the record, and return a figure that changes with all that NCCL does."""
        self.record.refresh()
        place = self.record.place()
        if place and (self._place is None or place[1] > self._place[1]):
            self._place = place
        return self.record.activity() + self.makes_a_rank + (self.record.status is not None)

    def operations(self) -> int:
        """Count those that the probe does not."""
        return self.record.operations() if self.makes_a_rank else 0

    def complete(self, facts: RankFacts) -> RankFacts:
        """Add to what the probe says. A launcher's numbers hold, unless NCCL's world is larger."""
        if not self.makes_a_rank or self._place is None:
            return facts
        status = self.record.status if facts.asked_status is None else facts.asked_status
        if (key := (facts, self._place, status)) != self._completed[0]:
            launched = facts.launched_as
            is_launched = launched is not None and launched[1] >= self._place[1]
            stage = "running" if facts.stage == "starting" else facts.stage
            completed = msgspec.structs.replace(
                facts,
                pid=self.record.pid,
                framework="nccl",
                launch=facts.launch if is_launched else "",
                launched_as=launched if is_launched else None,
                joined_as=launched if is_launched else self._place,
                stage=stage if self.record.status is None else "finalizing",
                asked_status=status,
                ras_address=self._ras_address,
            )
            self._completed = key, completed
        return self._completed[1]
