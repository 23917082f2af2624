"""Foresees, from their loaders, where ranks that still run will part."""

from collections.abc import Iterator

from stallwatch_agent.wire.data import Pass
from stallwatch_server.diagnosis.facts.peers import (
    LoopRank,
    commonest,
    fix_of,
    grouped,
    others,
    overruns,
)
from stallwatch_server.diagnosis.hypothesis import Hypothesis
from stallwatch_server.diagnosis.model import Evidence
from stallwatch_server.diagnosis.partings.words import (
    even_batches_or,
)
from stallwatch_server.text.words import agree, counted, format_duration, name_ranks, sentence

_COUNTS_LISTED = 6


def forecast(readers: list[LoopRank]) -> Iterator[Hypothesis]:
    # Alike ranks are the rule, and are passed over at little cost.
    lengths = {reader.loader.length for reader in readers}
    if len(lengths) == 1 and next(overruns(readers), None) is None:
        return
    rhythms = [reader.rhythm for reader in readers if reader.rhythm]
    # A rank with twice the batches and half the collectives in each is in step.
    gaps = {rhythm.gap for rhythm in rhythms if rhythm.steady}
    if len(gaps) != 1 or any(reader.loader.ending == "joins" for reader in readers):
        return
    if not all(rhythm.steady or rhythm.batches < 2 * min(gaps) for rhythm in rhythms):
        return
    gap = gaps.pop()
    for epoch, shortest in overruns(readers):
        if finding := _ran_out(readers, epoch, shortest, gap):
            yield finding
            break
    if finding := _predicted(readers, gap):
        yield finding


def _in_epoch(readers: list[LoopRank], epoch: int) -> list[tuple[LoopRank, Pass]]:
    return [(r, each) for r in readers for each in r.loader.passes if each.epoch == epoch]


def _ran_out(readers: list[LoopRank], epoch: int, shortest: int, gap: int) -> Hypothesis | None:
    passes = _in_epoch(readers, epoch)
    endings = {reader.loader.ending for reader in readers}
    short = [(r, each) for r, each in passes if each.exhausted and each.batches == shortest]
    most_synced = max(each.synced for _, each in short)
    # The batch in hand has not been counted as synced yet. A plain loop is sure to get there.
    is_sure = endings == {"plain"} and gap == 1
    beyond = [
        each
        for _, each in passes
        if each.batches >= shortest + gap
        and (each.synced > most_synced or (is_sure and each.synced))
    ]
    if not beyond:
        return None

    def count_of(each: Pass) -> int | None:
        is_known = each.length is not None and each.length >= each.batches
        return each.batches if each.exhausted else each.length if is_known else None

    known = {r.rank.number: count for r, p in passes if (count := count_of(p)) is not None}
    # Ranks that are still reading a stream will end like the other long ones, for all we know.
    longer = commonest([count for count in known.values() if count > shortest] or [shortest + 1])
    counts = {reader.rank.number: longer for reader, _ in passes} | known
    usual = commonest(counts.values())
    suspects = tuple(sorted(number for number, count in counts.items() if count != usual))
    first = tuple(sorted(reader.rank.number for reader, _ in short))
    has_rolled = any(reader.loader.epoch > epoch for reader, _ in short)
    summary = (
        f"{sentence(name_ranks(first))} ran out of data after {counted(shortest, 'batch')} in "
        f"epoch {epoch}, while the others went on."
    )
    if "open" in endings:
        summary += " That is harmless only if the job runs for a fixed number of steps."
    elif has_rolled:
        summary += (
            " Collectives now pair batches of different epochs, and the job will hang when the "
            "first rank finishes its last."
        )
    else:
        summary += " Their collectives in this loop have lost their partner."

    def state(each: Pass) -> str:
        if each.exhausted:
            return f"ran out after {counted(each.batches, 'batch')}"
        count = count_of(each)
        return (
            f"more than {counted(shortest, 'batch')}" if count is None else counted(count, "batch")
        )

    lines = grouped((state(each), reader.rank) for reader, each in passes)
    return _describe(readers, "open" not in endings, suspects or first, summary, lines)


def _predicted(readers: list[LoopRank], gap: int) -> Hypothesis | None:
    latest = max(reader.loader.epoch for reader in readers)
    for epoch in dict.fromkeys((1, latest - 1, latest)):
        passes = _in_epoch(readers, epoch)
        lengths = {r.rank.number: each.length for r, each in passes if each.length is not None}
        if len(set(lengths.values())) < 2 or any(_has_lied(reader) for reader, _ in passes):
            continue
        shortest = min(lengths.values())
        # Under accumulation, lengths that differ by less than a round may make equally many steps.
        if max(lengths.values()) - shortest >= gap and any(p.synced >= 2 for _, p in passes):
            return _prediction(passes, lengths, epoch)
    return None


def _has_lied(reader: LoopRank) -> bool:
    return any(
        each.length is not None
        and (each.batches > each.length or (each.exhausted and each.batches != each.length))
        for each in reader.loader.passes
    )


def _prediction(
    passes: list[tuple[LoopRank, Pass]], lengths: dict[int, int], epoch: int
) -> Hypothesis:
    readers = [reader for reader, _ in passes]
    shortest, usual = min(lengths.values()), commonest(lengths.values())
    first = [number for number, length in lengths.items() if length == shortest]
    summary = (
        f"{sentence(name_ranks(first))} {agree(first, 'has', 'have')} "
        f"{counted(shortest, 'batch')} and others have up to {max(lengths.values()):,}, in a loop "
        "that holds collectives."
    )
    moment = f"at batch {shortest + 1:,}{f' of epoch {epoch}' if epoch > 1 else ''}"
    moment += _time_left(passes, epoch, shortest)
    is_sure = False
    if any(reader.loader.ending != "plain" for reader in readers):
        summary += f" Unless the loop ends before that, the ranks will part {moment}."
    elif not all(reader.loader.trusted for reader in readers):
        summary += f" If the loaders' own lengths are right, the ranks will part {moment}."
    else:
        is_sure = True
        summary += f" The job will hang, or begin to pair different epochs, {moment}."
    lines = grouped(
        (counted(each.length, "batch"), r.rank) for r, each in passes if each.length is not None
    )
    suspects = tuple(sorted(number for number, length in lengths.items() if length != usual))
    return _describe(readers, is_sure, suspects, summary, lines)


def _time_left(passes: list[tuple[LoopRank, Pass]], epoch: int, shortest: int) -> str:
    reader, furthest = max(passes, key=lambda item: item[1].batches)
    batch_s = reader.loader.batch_s
    if reader.loader.epoch != epoch or furthest.batches > shortest or batch_s is None:
        return ""
    return f", in about {format_duration((shortest + 1 - furthest.batches) * batch_s)}"


def _describe(
    readers: list[LoopRank],
    is_sure: bool,
    suspects: tuple[int, ...],
    summary: str,
    lines: dict[str, tuple[int, ...]],
) -> Hypothesis:
    where = readers[0].loader.site.where
    fewest_first = sorted(lines.items(), key=lambda line: (len(line[1]), line[1]))
    if len(fewest_first) > _COUNTS_LISTED:
        del fewest_first[_COUNTS_LISTED - 1 : -1]
    return Hypothesis(
        ranks=suspects,
        waiting=others((reader.rank for reader in readers), suspects),
        summary=summary,
        advice=even_batches_or(fix_of("uneven_batches", readers[0].rank)),
        evidence=tuple(Evidence(ranks, what, where) for what, ranks in fewest_first),
        outlook="fatal" if is_sure else "harmless",
        is_forecast=True,
        topic="uneven_batches",
        fingerprint=where,
    )
