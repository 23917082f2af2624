"""Frameworks raise on the ranks that did nothing wrong. This looks back from their errors."""

from dataclasses import replace

from stallwatch_server.diagnosis.divergence.deadlock import explain_divergence
from stallwatch_server.diagnosis.divergence.parting import cannot_pair
from stallwatch_server.diagnosis.divergence.sides import Side, ended_sides, waiting_side
from stallwatch_server.diagnosis.model import Evidence, Finding, Rank
from stallwatch_server.diagnosis.rank_failed import Casualty, name_failure
from stallwatch_server.diagnosis.waits.book import Book
from stallwatch_server.diagnosis.waits.cohorts import Cohorts


def look_back(cohorts: Cohorts, victims: list[Casualty]) -> Finding | None:
    """``None`` where the ledgers show no divergence."""
    sides = _last_positions(cohorts, {victim.rank.number for victim in victims})
    if not any(side.call for side in sides):
        return None
    if all(side.call for side in sides) and not cannot_pair(sides):
        sides = _parted_leaders(sides, victims)
        if not sides:
            return None
    finding = explain_divergence(sides)
    first = victims[0].rank
    where = first.report.failure.where if first.report.failure else None
    error = Evidence((first.number,), f"then {name_failure(first.report)}", where)
    others = {number for side in sides if side.call for number in side.numbers}
    return replace(
        finding,
        waiting=tuple(sorted(others.difference(finding.ranks))),
        evidence=(*finding.evidence, error),
    )


def _parted_leaders(sides: list[Side], victims: list[Casualty]) -> list[Side]:
    """The error may have come before the slowest ranks had submitted their part."""
    counts = [victim.rank.report.operations for victim in victims]
    for reached in sorted({counts[0], max(counts)}):
        leaders = [side for side in sides if side.ranks[0].report.operations >= reached]
        if leaders and cannot_pair(leaders):
            return leaders
    return []


def _last_positions(cohorts: Cohorts, victims: set[int]) -> list[Side]:
    sides = []
    for cohort in cohorts.all:
        book = cohort.book
        if book.main.waits and not book.is_leaving:
            sides.append(waiting_side(cohort, is_past=cohort.condition == "gone"))
            continue
        struck = [rank for rank in cohort.ranks if rank.number in victims]
        if struck and (side := _failed_side(book, struck)):
            sides.append(side)
        ended = [r for r in cohort.ranks if r.number not in victims and _has_ended_well(r, book)]
        sides += ended_sides(book, ended)
    return sides


def _has_ended_well(rank: Rank, book: Book) -> bool:
    report = rank.report
    return not report.failure and (book.is_leaving or 0 in (report.asked_status, report.status))


def _failed_side(book: Book, ranks: list[Rank]) -> Side | None:
    """The latest call of the group that the error's line used, or else of the busiest group."""
    failure = ranks[0].report.failure
    latest = [history[-1] for key in book.groups if (history := book.history(key))]
    if not latest:
        return None
    where = failure.where if failure else None
    call = max(latest, key=lambda call: (call.site.where == where, call.submitted))
    tensors = [each for each in book.ledger.tensors if book.ledger.calls[each.call] is call]
    newest = max(tensors, key=lambda each: (each.submitted, each.pending), default=None)
    return Side(ranks, book, call, newest.names[-1] if newest and newest.names else None, True)
