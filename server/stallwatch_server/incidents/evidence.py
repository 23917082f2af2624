"""Keeps the stacks and histories of a job's stalls, which outlast its processes."""

from collections.abc import Callable
from dataclasses import dataclass

from stallwatch_server.diagnosis.model import Finding, Job
from stallwatch_server.document.model import Document, History, MergedStack
from stallwatch_server.incidents.histories import compare_histories
from stallwatch_server.incidents.stacks import merge_stacks


@dataclass(slots=True)
class _OfOneStall:
    """Each part is a function until someone asks for it, since merging takes time."""

    stacks: list[MergedStack] | Callable[[], list[MergedStack]] | None = None
    histories: list[History] | Callable[[], list[History]] | None = None
    fingerprint: str = ""
    ranks_seen: int = 0
    """How many the stacks are of."""


class StallEvidence:
    def __init__(self) -> None:
        self._current: _OfOneStall | None = None
        self._last_paged = _OfOneStall()

    def restore(self, stored: Document) -> None:
        if not self._last_paged.stacks:
            self._last_paged.stacks, self._last_paged.histories = stored.stacks, stored.histories

    def gather(self, view: Job, stall: Finding) -> bool:
        """Take a stall's evidence, and say whether a page's stacks have become more complete."""
        current = self._current
        # What a notice showed is out of date once the job has moved, however briefly.
        if not current or (
            current is not self._last_paged and current.fingerprint != stall.fingerprint
        ):
            current = self._current = _OfOneStall(fingerprint=stall.fingerprint)
        if stall.stalled_s is not None or not current.histories:
            current.histories = lambda: compare_histories(view, stall.ranks)
        seen = sum(rank.report.process is not None for rank in view.ranks.values())
        before = current.ranks_seen if current is self._last_paged else 0
        # As a job is ended, fewer and fewer of its ranks are left to be seen.
        if stall.stalled_s is not None and seen >= max(before, 1):
            current.stacks, current.ranks_seen = lambda: merge_stacks(view, stall.ranks), seen
        if stall.severity == "page":
            self._last_paged = current
        return current is self._last_paged and current.ranks_seen > before

    def note_recovery(self) -> None:
        """Forget what a notice showed. What a page showed is kept."""
        self._current = None

    def stacks(self) -> list[MergedStack]:
        for stall in filter(None, (self._current, self._last_paged)):
            if callable(stall.stacks):
                stall.stacks = stall.stacks()
            if stall.stacks:
                return stall.stacks
        return []

    def histories(self) -> list[History]:
        for stall in filter(None, (self._current, self._last_paged)):
            if callable(stall.histories):
                stall.histories = stall.histories()
            if stall.histories:
                return stall.histories
        return []
