"""A rank that skipped or repeated a batch, so that its collectives pair with another step's."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from stallwatch_agent.wire.data import Loader, Outlier, SyncPattern, marked_batch
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.facts.peers import (
    LoopRank,
    Peers,
    commonest,
    fix_of,
    grouped,
    name_batch,
    others,
    overruns,
)
from stallwatch_server.diagnosis.hypothesis import Hypothesis
from stallwatch_server.diagnosis.kinds import Rule
from stallwatch_server.diagnosis.model import Evidence, Rank
from stallwatch_server.text.words import agree, counted, name_ranks, sentence

RULE = Rule("ranks are out of step", "code")

_LINES_LISTED = 6
_ON_REPEATING = "make the ranks decide together: allreduce a flag, and let all repeat the batch."


class _Position(NamedTuple):
    rank: Rank
    rhythm: SyncPattern
    loader: Loader | None
    """``None`` where the script counts its own steps."""


@RULE.explains(Peers)
def _drifts(peers: Peers, facts: Facts) -> Iterator[Hypothesis]:
    for readers in peers.loops:
        if not any(reader.rhythm and reader.rhythm.oddities for reader in readers):
            continue
        # A generator that filters or packs its input uses up batches at its own rate.
        is_direct = all(r.loader.driver != "other" and r.loader.ending != "joins" for r in readers)
        positions = [_Position(r.rank, r.rhythm, r.loader) for r in readers if r.rhythm]
        where = readers[0].loader.site.where
        if is_direct and (finding := _judge(positions, where)) and _is_even(readers):
            yield finding
    teams: defaultdict[tuple[str, str], list[_Position]] = defaultdict(list)
    for rank, data in peers.counted:
        for rhythm in data.step_rhythms:
            teams[data.step_site or "", rhythm.group].append(_Position(rank, rhythm, None))
    yield from filter(None, (_judge(team, where) for (where, _), team in teams.items()))


def _is_even(readers: list[LoopRank]) -> bool:
    lengths = {each.length for reader in readers for each in reader.loader.passes[:1]}
    return len(lengths) < 2 and not any(overruns(readers))


def _counts_at_common_batch(positions: list[_Position]) -> tuple[int, list[int]] | None:
    batches = [position.rhythm.batches for position in positions]
    first, last = min(batches), max(batches)
    levels = range(min(len(position.rhythm.marks) for position in positions))
    common = [(marked_batch(first, k), k) for k in levels if marked_batch(last, k) <= first]
    for batch, level in sorted(common, reverse=True):
        counts = [position.rhythm.marks[level] for position in positions]
        if None not in counts:
            return batch, [count or 0 for count in counts]
    return None


def _judge(positions: list[_Position], where: str) -> Hypothesis | None:
    patterns = {(each.rhythm.steady, each.rhythm.gap, each.rhythm.operations) for each in positions}
    is_steady, gap, operations = next(iter(patterns))
    found = _counts_at_common_batch(positions) if is_steady and len(patterns) == 1 else None
    if found is None or len(set(found[1])) == 1:
        return None
    batch, counts = found
    # What every rank does, such as reducing a metric now and then, is the job's own way.
    seen = Counter(oddity for position in positions for oddity in position.rhythm.oddities)
    slips = [_first_slip(position.rhythm, seen, len(positions), batch) for position in positions]
    clean = Counter(count for count, slip in zip(counts, slips, strict=True) if slip is None)
    tally = clean or Counter(counts)
    usual = commonest(tally.elements())
    reference = positions[counts.index(usual)].rhythm
    drifters = []
    for position, count, slip in zip(positions, counts, slips, strict=True):
        steps, rest = divmod(count - usual, operations)
        # An extra collective of another kind is a mismatch, and no repeated step.
        is_alike = steps < 0 or position.rhythm.repertoire == reference.repertoire
        # A slip goes unrecorded where the loop has often done the like, on all ranks.
        is_outvoted = gap == 1 and _is_for_loop(position) and 2 * tally[usual] > len(positions)
        if steps and not rest and is_alike and (slip or is_outvoted):
            drifters.append((position, steps, slip))
    return _describe(positions, drifters, where) if drifters else None


def _first_slip(
    rhythm: SyncPattern, seen: Counter[Outlier], everyone: int, until: int
) -> Outlier | None:
    for oddity in rhythm.oddities:
        # Ranks that take every n-th batch of one stream begin at different ones.
        is_offset = oddity.batch == oddity.gap <= rhythm.gap and rhythm.gap > 1
        began = oddity.batch - max(oddity.gap - rhythm.gap, 0)
        if seen[oddity] < everyone and not is_offset and began <= until:
            return oddity
    return None


def _is_for_loop(position: _Position) -> bool:
    return position.loader is not None and position.loader.driver == "for"


def _name_batch(position: _Position, slip: Outlier | None) -> str:
    return name_batch(position.loader, position.rhythm, slip) if slip else "a batch"


def _describe(
    positions: list[_Position], drifters: list[tuple[_Position, int, Outlier | None]], where: str
) -> Hypothesis:
    def story(position: _Position, steps: int, slip: Outlier | None) -> str:
        did = "left out the collectives of" if steps < 0 else "repeated the collectives of"
        state = f"{counted(abs(steps), 'step')} {'ahead' if steps < 0 else 'behind'}"
        return f"{did} {_name_batch(position, slip)}; now {state} in the data"

    drifters.sort(key=lambda drifter: drifter[2].batch if drifter[2] else math.inf)
    lines = grouped((story(*drifter), drifter[0].rank) for drifter in drifters)
    suspects = tuple(sorted(position.rank.number for position, _, _ in drifters))
    rest = others((position.rank for position in positions), suspects)
    position, steps, slip = drifters[0]
    evidence = [Evidence(ranks, what, where) for what, ranks in lines.items()][:_LINES_LISTED]
    # Code that calls next() by itself may be replacing a batch that it found unfit.
    is_sure = position.loader is None or _is_for_loop(position)
    return Hypothesis(
        outlook="fatal" if is_sure else "harmless",
        ranks=suspects,
        waiting=rest,
        summary=(
            f"{sentence(name_ranks(suspects))} {agree(suspects, 'has', 'have')} been out of step "
            f"since {'skipping' if steps < 0 else 'repeating'} {_name_batch(position, slip)}. "
            "The collectives still pair, but each joins gradients of different steps, and the job "
            "will hang when the first rank ends its loop."
        ),
        advice=fix_of("skip", position.rank) if steps < 0 else _ON_REPEATING,
        evidence=(*evidence, Evidence(rest, "in step", where)),
        topic="step_drift",
        fingerprint=where,
    )
