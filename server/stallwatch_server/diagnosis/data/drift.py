"""A rank that skipped or repeated a batch, so that its collectives pair with another step's."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from stallwatch_agent.wire.data import Loader, Oddity, Rhythm, marked_batch
from stallwatch_server.diagnosis.data.peers import Member, Reader, grouped, others
from stallwatch_server.diagnosis.data.uneven import is_even
from stallwatch_server.diagnosis.model import Evidence, Finding, Rank
from stallwatch_server.text.words import agree, counted, name_ranks, sentence

_LINES_LISTED = 6
_ADVICE = (
    "make the ranks decide together: allreduce a flag, and let all of them skip or repeat the "
    "batch. Or have the rank take part with zero gradients."
)


class _Walker(NamedTuple):
    rank: Rank
    rhythm: Rhythm
    loader: Loader | None
    """``None`` where the script counts its own steps."""


def find_drift(members: list[Member], loops: list[list[Reader]]) -> Finding | None:
    for readers in loops:
        if not any(reader.rhythm and reader.rhythm.oddities for reader in readers):
            continue
        # A generator that filters or packs its input uses up batches at its own rate.
        is_direct = all(r.loader.driver != "other" and r.loader.ending != "joins" for r in readers)
        walkers = [_Walker(r.rank, r.rhythm, r.loader) for r in readers if r.rhythm]
        where = readers[0].loader.site.where
        if is_direct and (finding := _judge(walkers, where)) and is_even(readers):
            return finding
    teams: defaultdict[tuple[str, str], list[_Walker]] = defaultdict(list)
    for rank, data in members:
        for rhythm in data.step_rhythms:
            teams[data.step_site or "", rhythm.group].append(_Walker(rank, rhythm, None))
    return next(filter(None, (_judge(team, where) for (where, _), team in teams.items())), None)


def _counts_at_common_batch(walkers: list[_Walker]) -> tuple[int, list[int]] | None:
    positions = [walker.rhythm.batches for walker in walkers]
    first, last = min(positions), max(positions)
    levels = range(min(len(walker.rhythm.marks) for walker in walkers))
    common = [(marked_batch(first, k), k) for k in levels if marked_batch(last, k) <= first]
    for batch, level in sorted(common, reverse=True):
        counts = [walker.rhythm.marks[level] for walker in walkers]
        if None not in counts:
            return batch, [count or 0 for count in counts]
    return None


def _judge(walkers: list[_Walker], where: str) -> Finding | None:
    patterns = {(each.rhythm.steady, each.rhythm.gap, each.rhythm.operations) for each in walkers}
    is_steady, gap, operations = next(iter(patterns))
    found = _counts_at_common_batch(walkers) if is_steady and len(patterns) == 1 else None
    if found is None or len(set(found[1])) == 1:
        return None
    batch, counts = found
    # What every rank does, such as reducing a metric now and then, is the job's own way.
    seen = Counter(oddity for walker in walkers for oddity in walker.rhythm.oddities)
    slips = [_first_slip(walker.rhythm, seen, len(walkers), batch) for walker in walkers]
    clean = Counter(count for count, slip in zip(counts, slips, strict=True) if slip is None)
    tally = clean or Counter(counts)
    usual = max(tally, key=lambda count: (tally[count], count))
    reference = walkers[counts.index(usual)].rhythm
    drifters = []
    for walker, count, slip in zip(walkers, counts, slips, strict=True):
        steps, rest = divmod(count - usual, operations)
        # An extra collective of another kind is a mismatch, and no repeated step.
        is_alike = steps < 0 or walker.rhythm.repertoire == reference.repertoire
        # A slip goes unrecorded where the loop has often done the like, on all ranks.
        is_outvoted = gap == 1 and _is_for_loop(walker) and 2 * tally[usual] > len(walkers)
        if steps and not rest and is_alike and (slip or is_outvoted):
            drifters.append((walker, steps, slip))
    return _finding(walkers, drifters, where) if drifters else None


def _first_slip(rhythm: Rhythm, seen: Counter[Oddity], everyone: int, until: int) -> Oddity | None:
    for oddity in rhythm.oddities:
        # Ranks that take every n-th batch of one stream begin at different ones.
        is_offset = oddity.batch == oddity.gap <= rhythm.gap and rhythm.gap > 1
        began = oddity.batch - max(oddity.gap - rhythm.gap, 0)
        if seen[oddity] < everyone and not is_offset and began <= until:
            return oddity
    return None


def _is_for_loop(walker: _Walker) -> bool:
    return walker.loader is not None and walker.loader.driver == "for"


def _name_batch(walker: _Walker, slip: Oddity | None) -> str:
    if slip is None:
        return "a batch"
    place, epoch = slip.place - max(slip.gap - walker.rhythm.gap, 0), slip.epoch
    if walker.loader is None:
        return f"step {place:,}"
    if place < 1:
        before = next((each for each in walker.loader.passes if each.epoch == epoch - 1), None)
        if before is None:
            return f"a batch at the end of epoch {epoch - 1}"
        place, epoch = place + before.batches, epoch - 1
    return f"batch {place:,} of epoch {epoch}"


def _finding(
    walkers: list[_Walker], drifters: list[tuple[_Walker, int, Oddity | None]], where: str
) -> Finding:
    def story(walker: _Walker, steps: int, slip: Oddity | None) -> str:
        did = "left out the collectives of" if steps < 0 else "repeated the collectives of"
        state = f"{counted(abs(steps), 'step')} {'ahead' if steps < 0 else 'behind'}"
        return f"{did} {_name_batch(walker, slip)}; now {state} in the data"

    drifters.sort(key=lambda drifter: drifter[2].batch if drifter[2] else math.inf)
    lines = grouped((story(*drifter), drifter[0].rank) for drifter in drifters)
    suspects = tuple(sorted(walker.rank.number for walker, _, _ in drifters))
    rest = others((walker.rank for walker in walkers), suspects)
    walker, steps, slip = drifters[0]
    evidence = [Evidence(ranks, what, where) for what, ranks in lines.items()][:_LINES_LISTED]
    # Code that calls next() by itself may be replacing a batch that it found unfit.
    is_sure = walker.loader is None or _is_for_loop(walker)
    return Finding(
        kind="step_drift",
        severity="page" if is_sure else "notice",
        certainty="likely",
        ranks=suspects,
        waiting=rest,
        summary=(
            f"{sentence(name_ranks(suspects))} {agree(suspects, 'has', 'have')} been out of step "
            f"since {'skipping' if steps < 0 else 'repeating'} {_name_batch(walker, slip)}. "
            "The collectives still pair, but each joins gradients of different steps, and the job "
            "will hang when the first rank ends its loop."
        ),
        advice=_ADVICE,
        evidence=(*evidence, Evidence(rest, "in step", where)),
        topic="step_drift",
        fingerprint=where,
    )
