"""Weighs the diagnoses of a job's worlds against one another."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from stallwatch_server.diagnosis.facts.serving import is_active, trains
from stallwatch_server.diagnosis.model import CONTACT, SCRIPT_TRACK, Diagnosis, Job
from stallwatch_server.diagnosis.policy.orders import ranks_to_pause
from stallwatch_server.document.model import StageRow


class Verdict(NamedTuple):
    view: Job
    diagnosis: Diagnosis

    @property
    def is_at_work(self) -> bool:
        """It advances, or is in a pause that has not paged."""
        stall = self.diagnosis.stall
        has_paged = stall is not None and stall.severity == "page"
        return self.view.track != SCRIPT_TRACK and is_active(self.view) and not has_paged

    @property
    def makes_steps(self) -> bool:
        return any(rank.report.times for rank in self.view.ranks.values())

    def row(self) -> StageRow:
        reports = [rank.report for rank in self.view.ranks.values()]
        state = self.diagnosis.state
        if all(report.stage == "exited" for report in reports):
            state = "failed" if any(r.failure or r.status for r in reports) else "finished"
        return StageRow(
            name=self.view.stage or "the script",
            state=state,
            world_size=self.view.world_size,
            steps=max((report.steps for report in reports), default=0),
        )


def focus_first(verdicts: list[Verdict], paged: Collection[int]) -> list[Verdict]:
    """Put the world that most needs a look first. ``paged`` are the tracks with an open page."""

    def claim(verdict: Verdict) -> tuple[object, ...]:
        view, diagnosis = verdict
        stands_still = diagnosis.stall is not None and diagnosis.stall.stalled_s is not None
        pages = any(finding.severity == "page" for finding in diagnosis.findings)
        is_training = any(map(trains, view.ranks.values()))
        urgency = pages and stands_still, stands_still, pages, view.track in paged
        return *urgency, verdict.is_at_work, is_training, view.world_size

    if len(verdicts) == 1:
        return verdicts
    focus, *others = sorted(verdicts, key=claim, reverse=True)
    return [focus, *map(_without_contact, others)]


def _without_contact(verdict: Verdict) -> Verdict:
    """A job falls silent as a whole, which is one incident."""
    findings = tuple(each for each in verdict.diagnosis.findings if each.topic != CONTACT)
    return Verdict(verdict.view, replace(verdict.diagnosis, findings=findings))


def native_stacks_wanted(verdicts: list[Verdict]) -> dict[str, tuple[int, ...]]:
    wanted: dict[str, tuple[int, ...]] = {}
    for view, diagnosis in verdicts:
        for number in ranks_to_pause(diagnosis):
            if rank := view.ranks.get(number):
                wanted[rank.node.id] = (*wanted.get(rank.node.id, ()), rank.report.pid)
    return wanted
