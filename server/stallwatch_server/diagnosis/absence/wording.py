"""From the causes of single ranks to one finding's summary and evidence."""

from collections import defaultdict
from collections.abc import Iterable

from stallwatch_server.diagnosis.absence.cause import Cause
from stallwatch_server.diagnosis.absence.phrases import of_several
from stallwatch_server.diagnosis.model import Evidence, Job, Rank
from stallwatch_server.text.words import agree, counted, name_ranks, sentence

_GROUPS_SHOWN = 6

Explained = tuple[Rank, Cause]


def group_alike(explained: Iterable[Explained]) -> list[list[Explained]]:
    """Ranks in the same plight at the same lines, the rarest first."""
    groups: defaultdict[object, list[Explained]] = defaultdict(list)
    for rank, cause in explained:
        where = cause.lines[0][1] if cause.lines else None
        groups[cause.kind, cause.state, where].append((rank, cause))
    return sorted(groups.values(), key=lambda group: (len(group), group[0][0].number))


def numbers(explained: Iterable[Explained]) -> tuple[int, ...]:
    return tuple(sorted(rank.number for rank, _ in explained))


def evidence_of(groups: list[list[Explained]]) -> list[Evidence]:
    evidence = []
    for group in groups[:_GROUPS_SHOWN]:
        ranks = numbers(group)
        first, cause = group[0]
        for at, (what, where) in enumerate(cause.lines):
            is_common = all(other.lines[at : at + 1] == ((what, where),) for _, other in group)
            seen_on = "" if is_common else f" (seen on rank {first.number})"
            evidence.append(Evidence(ranks, of_several(what, len(ranks)) + seen_on, where))
        if first.report.process is not None and first.report.stage != "finalizing":
            evidence += [Evidence(ranks, unseen) for unseen in first.report.process.unseen]
    if rest := [each for group in groups[_GROUPS_SHOWN:] for each in group]:
        evidence.append(Evidence(numbers(rest), "in other places"))
    return evidence


def summary_of(groups: list[list[Explained]], waiting: tuple[int, ...]) -> str:
    state = groups[0][0][1].state
    ranks = numbers(each for group in groups if group[0][1].state == state for each in group)
    summary = f"{sentence(name_ranks(ranks))} {agree(ranks, 'is', 'are')} {state}."
    if waiting:
        verb = agree(waiting, "waits", "wait")
        summary += f" {sentence(name_ranks(waiting))} {verb} for {agree(ranks, 'it', 'them')}."
    return summary


def equal_counts(job: Job) -> str:
    """Rules out uneven data, which a starved rank is often taken for; empty if it cannot."""
    reports = [rank.report for rank in job.ranks.values()]
    if len(reports) < 2 or len(reports) < job.world_size:
        return ""
    loaders = [report.data.loaders if report.data else () for report in reports]
    lengths = {each[0].length if each else None for each in loaders}
    if len(lengths) > 1:
        return ""
    if (length := lengths.pop()) is not None:
        return f" Batch counts are equal, {counted(length, 'batch')} on every rank: not the cause."
    steps = [report.steps for report in reports]
    if min(steps) > 0 and max(steps) - min(steps) <= 1:
        return " Batch counts are equal so far on every rank: they are not the cause."
    return ""
