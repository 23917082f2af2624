"""The stacks and histories of a job's stalls, which outlast the processes that they are of."""

from dataclasses import dataclass, field

from stallwatch_server.diagnosis.model import Diagnosis, Job
from stallwatch_server.document.model import Document, History, MergedStack
from stallwatch_server.incidents.cache import Thrifty
from stallwatch_server.incidents.describe import stalled_stacks
from stallwatch_server.incidents.histories import compare_histories


@dataclass(slots=True)
class _OfOneStall:
    """Merged only if someone asks."""

    stacks: Thrifty[MergedStack] = field(default_factory=Thrifty)
    histories: Thrifty[History] = field(default_factory=Thrifty)
    ranks_seen: int = 0
    """How many the stacks are of."""


class Evidence:
    def __init__(self) -> None:
        self._current = _OfOneStall()
        self._last_paged = _OfOneStall()
        self._is_over = True

    def restore(self, stored: Document) -> None:
        if not self._last_paged.stacks.is_set:
            self._last_paged.stacks.set(lambda: stored.stacks)
            self._last_paged.histories.set(lambda: stored.histories)

    def gather(self, view: Job, diagnosis: Diagnosis) -> bool:
        """Say whether a page's stacks have become more complete."""
        stall = diagnosis.stall
        if stall is None:
            return False
        if self._is_over:
            self._current, self._is_over = _OfOneStall(), False
        current = self._current
        if stall.stalled_s is not None or not current.histories.is_set:
            current.histories.set(lambda: compare_histories(view, stall.ranks))
        seen = sum(rank.report.process is not None for rank in view.ranks.values())
        before = current.ranks_seen if current is self._last_paged else 0
        # As a job is ended, fewer and fewer of its ranks are left to be seen.
        if stall.stalled_s is not None and seen >= max(before, 1):
            current.stacks.set(lambda: stalled_stacks(view, diagnosis))
            current.ranks_seen = seen
        if stall.severity == "page":
            self._last_paged = current
        return current is self._last_paged and current.ranks_seen > before

    def note_recovery(self) -> None:
        """What a notice showed is forgotten, and what a page showed is kept."""
        if not self._is_over:
            self._current, self._is_over = _OfOneStall(), True

    def stacks(self, is_final: bool = False) -> list[MergedStack]:
        return self._current.stacks.get(is_final) or self._last_paged.stacks.get(is_final)

    def histories(self, is_final: bool = False) -> list[History]:
        return self._current.histories.get(is_final) or self._last_paged.histories.get(is_final)
