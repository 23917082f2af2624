"""A diagnosis from stacks alone. With no counts to go on, nothing is ever proven."""

from collections import defaultdict
from collections.abc import Collection
from math import inf

from stallwatch_cli.inspection.positions import UNSEEN, Position, position_of
from stallwatch_cli.inspection.survey import Sighting
from stallwatch_server.diagnosis.absence.explain import describe_holdup
from stallwatch_server.diagnosis.absence.interactive import at_prompt
from stallwatch_server.diagnosis.absence.stacks import main_thread, user_line
from stallwatch_server.diagnosis.absence.timing import Timing
from stallwatch_server.diagnosis.model import (
    Diagnosis,
    Evidence,
    Finding,
    Holdup,
    Job,
    Kind,
    Severity,
)
from stallwatch_server.text.words import agree, name_ranks, sentence

# Whoever asks has already waited long enough.
_NOW = Timing(notice_s=0.0, stall_s=0.0, busy_s=inf, rest_s=inf)
_RERUN = "Under `stallwatch run` the counts of batches and collectives would tell for sure."

Sides = list[tuple[Position, tuple[int, ...]]]


def diagnose_from_outside(job: Job, sightings: list[Sighting], seconds: float) -> Diagnosis:
    if all(rank.report.stopped for rank in job.ranks.values()):
        return Diagnosis("paused")
    waits: defaultdict[Position, list[int]] = defaultdict(list)
    for sighting in sightings if job.world_size > 1 else ():
        if job.ranks[sighting.found.rank].report.stage != "running" or not sighting.samples:
            continue
        if _moves_through_collectives(sighting):
            return Diagnosis("running")
        if position := position_of(sighting.samples[-1]):
            waits[position].append(sighting.found.rank)
    sides = sorted(((at, tuple(ranks)) for at, ranks in waits.items()), key=lambda s: len(s[1]))
    all_local = all(sighting.found.all_local for sighting in sightings)
    finding = _Case(job, sides, seconds).judge(all_local)
    if finding is None:
        return Diagnosis("running")
    return Diagnosis("stalled" if finding.severity == "page" else "running", (finding,))


def _moves_through_collectives(sighting: Sighting) -> bool:
    readable = [sample for sample in sighting.samples if main_thread(sample).stack]
    positions = {position_of(sample) for sample in readable}
    if len(positions) > 1 or positions <= {None}:
        return len(positions) > 1
    # At one line throughout, but going round a loop: it prints, or wakes from a sleeping wait.
    last = sighting.samples[-1]
    main = main_thread(last)
    sleeps = main.blocker is not None and main.blocker.kind == "lock" and not last.starved_s
    return last.written > 0 or (sleeps and all(main_thread(each).wakes for each in readable))


class _Case:
    def __init__(self, job: Job, sides: Sides, seconds: float) -> None:
        self._job = job
        self._sides = sides
        self._seconds = seconds
        self._waiting = {rank for _, ranks in sides for rank in ranks}

    def judge(self, all_local: bool) -> Finding | None:
        job = self._job
        if stopped := [number for number, rank in job.ranks.items() if rank.report.stopped]:
            lines = [
                Evidence((n,), "stopped by a signal", user_line(job.ranks[n])) for n in stopped
            ]
            advice = "continue it with kill -CONT, and find what stopped it."
            return self._blame("rank_stopped", stopped, "stopped while others run", advice, lines)
        absent = [rank for number, rank in job.ranks.items() if number not in self._waiting]
        left = [rank.number for rank in absent if rank.report.stage != "running"]
        gone = sorted(set(range(job.world_size)) - job.ranks.keys()) if all_local else []
        if self._waiting and (left or gone):
            lines = [Evidence(tuple(gone), "has exited")] if gone else []
            lines += [Evidence(tuple(left), "its script has ended")] if left else []
            advice = (
                "look in its output for an exception. If there is none it ran out of batches "
                f"first: give every rank the same number. {_RERUN}"
            )
            return self._blame("rank_failed", left + gone, "no longer in the job", advice, lines)
        if absent:
            processes = [rank.report.process for rank in absent]
            if not self._waiting and all(each and at_prompt(each) for each in processes):
                return None
            holdup = Holdup(absent, tuple(sorted(self._waiting)), self._waits(), self._seconds)
            return describe_holdup(job, holdup, _NOW)
        return self._compare_sides() if len(self._sides) > 1 else self._all_in_one_place()

    def _compare_sides(self) -> Finding:
        commonest = self._sides[-1]
        tied = len(self._sides[-2][1]) == len(commonest[1])
        odd = [rank for _, ranks in self._sides[:-1] for rank in ranks]
        loops = {loop for position, _ in self._sides for loop in position.loops}
        for loop in sorted(loops, key=lambda loop: loop.last - loop.first):
            short = [rank for at, ranks in self._sides if at.is_past(loop) for rank in ranks]
            if not short:
                continue
            still = sorted(self._waiting - set(short))
            inside = len(still) < len(short)
            place = f"{'still in' if inside else 'past'} the loop at {loop.file}:{loop.first}"
            state = f"{place}, which the other ranks {'have left' if inside else 'are still in'}"
            advice = f"give every rank the same number of batches. {_RERUN}"
            return self._blame("uneven_batches", still if inside else short, state, advice)
        return self._blame(
            "collective_mismatch",
            sorted(self._waiting) if tied else odd,
            "in different collectives" if tied else "in another collective than the rest",
            f"make every rank reach the same collectives in the same order. {_RERUN}",
        )

    def _all_in_one_place(self) -> Finding:
        job = self._job
        if job.lacks_ranks:
            state = "in a collective, waiting for ranks that were not inspected"
            advice = "run stallwatch inspect on the launcher, and on the job's other nodes."
        elif self._sides[0][0] is UNSEEN:
            state = "busy, either computing or polling inside MPI; no stack tells which"
            advice = _RERUN
        else:
            state = "in the same collective, and none was seen to leave it"
            advice = (
                "if the job has stopped, check the network, and that the ranks pass tensors of "
                f"the same name and shape. {_RERUN}"
            )
        return self._blame("transport_stall", [], state, advice, severity="notice")

    def _waits(self, first: Collection[int] = ()) -> tuple[Evidence, ...]:
        return tuple(
            Evidence(ranks, f"{agree(ranks, 'waits', 'wait')} in {at.operation}", at.where)
            for at, ranks in sorted(self._sides, key=lambda side: side[1][0] not in first)
        )

    def _blame(
        self,
        kind: Kind,
        ranks: list[int],
        state: str,
        advice: str,
        lines: Collection[Evidence] = (),
        severity: Severity = "page",
    ) -> Finding:
        subjects = ranks or sorted(self._waiting)
        return Finding(
            kind=kind,
            severity=severity,
            certainty="likely",
            ranks=tuple(sorted(ranks)),
            waiting=tuple(sorted(self._waiting - set(ranks))),
            summary=f"{sentence(name_ranks(subjects))} {agree(subjects, 'is', 'are')} {state}.",
            advice=advice,
            evidence=(*lines, *self._waits(ranks)),
            stalled_s=self._seconds,
        )
