"""Some ranks have left a loop in which the others still submit collectives."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from stallwatch_agent.wire.data import Loader
from stallwatch_agent.wire.ledger import Call, Site
from stallwatch_server.diagnosis.divergence.parting import partings
from stallwatch_server.diagnosis.divergence.sides import (
    Side,
    doing,
    is_branch,
    is_loop,
    line_of,
    merged,
    numbers_in,
    shared_length,
)
from stallwatch_server.diagnosis.model import Finding, Rank
from stallwatch_server.diagnosis.waits.book import MESSAGES
from stallwatch_server.text.words import counted, name_ranks, sentence

_MOST_CALLS_TRIED = 64


@dataclass(frozen=True)
class _Tally:
    passes: dict[Side, int]
    short: set[Side]
    loop: str | None
    """Its line."""
    noun: str = "batch"
    lengths: dict[Side, int] | None = None
    """Where all are known they name every odd rank, not only the first to run out."""
    is_cumulative: bool = False


def find_uneven_batches(sides: list[Side]) -> Finding | None:
    tally = _by_loaders(sides) or _by_calls(next(partings(sides), sides)) or _by_calls(sides)
    return _describe(tally) if tally else None


def _loader(rank: Rank, site: Site) -> Loader | None:
    for loader in rank.report.data.loaders if rank.report.data else ():
        if loader.site == site:
            return loader
    return None


def _split_by_loader(sides: list[Side], site: Site) -> dict[Side, Loader] | None:
    found = {}
    for side in sides:
        alike: dict[tuple[object, ...], tuple[Loader, list[Rank]]] = {}
        for rank in side.ranks:
            if (loader := _loader(rank, site)) is None:
                return None
            key = (loader.length, loader.epoch, loader.batches, loader.exhausted)
            alike.setdefault(key, (loader, []))[1].append(rank)
        for loader, ranks in alike.values():
            found[Side(ranks, side.book, side.call, side.name, side.is_past)] = loader
    return found


def _by_loaders(sides: list[Side]) -> _Tally | None:
    data = sides[0].ranks[0].report.data
    for site in (loader.site for loader in (data.loaders if data else ())):
        loaders = _split_by_loader(sides, site) or {}
        inside = {
            side: loader
            for side, loader in loaders.items()
            if side.call and not loader.exhausted and _may_be_inside(side, site)
        }
        if not inside:
            continue
        slowest = min(inside.values(), key=lambda loader: (loader.epoch, -loader.batches))
        ends = {side: _ran_out_after(loader, slowest) for side, loader in loaders.items()}
        if short := {side for side, end in ends.items() if end is not None}:
            passes = {s: ends[s] or 0 if s in short else own.batches for s, own in loaders.items()}
            lengths = {s: own.length for s, own in loaders.items() if own.length is not None}
            are_true = len(lengths) == len(loaders) and all(lengths[s] == ends[s] for s in short)
            return _Tally(passes, short, site.where, lengths=lengths if are_true else None)
    return None


def _may_be_inside(side: Side, loader_site: Site) -> bool:
    """A loop that a library runs leaves no trace in the path."""
    return f"for {loader_site.where}" in side.path or side.where == loader_site.where


def _ran_out_after(loader: Loader, slowest: Loader) -> int | None:
    """How many batches it had, if that is fewer than a rank that is still in the loop."""
    if loader.epoch == slowest.epoch:
        return loader.batches if loader.exhausted and loader.batches < slowest.batches else None
    if loader.epoch > slowest.epoch and loader.length is not None:
        return loader.length if loader.length < (slowest.length or slowest.batches) else None
    return None


def _counts(side: Side) -> Counter[tuple[str, Site]]:
    """Passes by each call. A call that pairs by name may submit many names in each."""
    ledger = side.book.ledger
    recurring: Counter[int] = Counter()
    for tensors in ledger.tensors:
        recurring[tensors.call] += len(tensors.names) * tensors.submitted
    most = {each.call: each.submitted for each in sorted(ledger.tensors, key=lambda t: t.submitted)}
    counts: Counter[tuple[str, Site]] = Counter()
    for index, call in enumerate(ledger.calls):
        is_by_name = recurring[index] == call.submitted and most.get(index, 0) > 1
        counts[call.op, call.site] += most[index] if is_by_name else call.submitted
    counts.subtract((call.op, call.site) for call in side.later)
    return counts


def _looping_calls(sides: list[Side]) -> Iterator[Call]:
    """Those that ranks wait in come first, then those of the loops that they have been through."""
    calls = [side.call for side in sides if side.call]
    books = {side.book: None for side in sides[:8]}
    calls += sorted((c for b in books for c in b.ledger.calls), key=lambda call: -call.submitted)
    looping = (c for c in calls if c.needs not in MESSAGES and any(map(is_loop, c.site.path)))
    yield from list({(c.op, c.site): c for c in looping}.values())[:_MOST_CALLS_TRIED]


def _by_calls(sides: list[Side]) -> _Tally | None:
    counts = {side: _counts(side) for side in sides}
    for call in _looping_calls(sides):
        passes = {side: counts[side][call.op, call.site] for side in sides}
        most = max(passes.values())
        behind = [side for side in sides if passes[side] < most]
        short = {side for side in behind if _has_left(side, call, passes[side])}
        # Ranks inside the loop may be a call apart, but no rank that is behind may be elsewhere.
        if short and all(side in short or _is_inside(side, call) for side in behind):
            return _count_in_batches(_Tally(passes, short, None), call)
    return None


def _is_inside(side: Side, call: Call) -> bool:
    shared = shared_length(side.path, call.site.path)
    return side.call is not None and not any(map(is_loop, call.site.path[shared:]))


def _has_left(side: Side, call: Call, passes: int) -> bool:
    """It came out of the loop around ``call`` by the loop's end, not by a branch of its own."""
    path = call.site.path
    shared = shared_length(side.path, path)
    theirs, own = path[shared:], side.path[shared:]
    loops = [index for index, step in enumerate(theirs) if is_loop(step)]
    if not loops or (own and is_branch(own[0])):
        return False
    if side.call is None and any(rank.report.asked_status != 0 for rank in side.ranks):
        return False
    if not passes and any(map(is_branch, theirs[: loops[-1]])):
        return False  # It may never have come to that loop.
    # A conditional call in an inner loop may be one for each parameter that has a gradient.
    is_conditional = any(map(is_branch, theirs[loops[-1] :]))
    return not (is_conditional and any(map(is_loop, path[:shared])))


def _count_in_batches(tally: _Tally, call: Call) -> _Tally:
    """The script's own steps are a better count than calls, where they tell the same story."""
    loops = [line_of(step) for step in call.site.path if is_loop(step)]
    reports = {side: side.ranks[0].report for side in tally.passes}
    is_now = not any(side.later for side in reports)
    if (
        is_now
        and len(loops) > 1
        and all(r.step_source in ("step", "optimizer") for r in reports.values())
    ):
        finished = {
            side: report.steps + (side not in tally.short) for side, report in reports.items()
        }
        if max(finished[side] for side in tally.short) < max(finished.values()):
            return _Tally(finished, tally.short, None, is_cumulative=True)
    is_plain = not any(map(is_branch, call.site.path[-1:]))
    noun = "batch" if is_plain else "collective"
    return _Tally(tally.passes, tally.short, loops[-1], noun, is_cumulative=len(loops) > 1)


def _odd_ones(tally: _Tally) -> list[Side]:
    """Those that differ from the commonest count; in a tie, the short ones."""
    most = max(tally.passes.values())
    counts = tally.lengths or {s: n if s in tally.short else most for s, n in tally.passes.items()}
    votes: Counter[int] = Counter()
    for side, count in counts.items():
        votes[count] += len(side.ranks)
    commonest = max(votes, key=lambda count: (votes[count], count))
    return [side for side, count in counts.items() if count != commonest]


def _line(side: Side, tally: _Tally) -> tuple[Side, tuple[str, str], str | None]:
    passes = tally.passes[side]
    amount = counted(passes, tally.noun) + (" in all" if tally.is_cumulative else "")
    if side in tally.short:
        story = (f"left the loop after {amount}",) * 2
    elif tally.noun == "batch" and not tally.is_cumulative:
        of = f" of {tally.lengths[side]:,}" if tally.lengths else ""
        verbs = ("was", "were") if side.is_past or side.call is None else ("is", "are")
        place = f"in batch {passes:,}{of}"
        story = f"{verbs[0]} {place}", f"{verbs[1]} {place}"
    else:
        story = (f"got to {amount}",) * 2
    one, many = doing(side)
    return side, (f"{story[0]}, {one}", f"{story[1]}, {many}"), side.where or tally.loop


def _describe(tally: _Tally) -> Finding:
    odd = _odd_ones(tally)
    blamed = set(odd)
    rest = [side for side in tally.passes if side not in blamed]
    short = numbers_in(tally.short)
    long = numbers_in(side for side in tally.passes if side not in tally.short)
    fewest = min(tally.passes[side] for side in tally.short)
    loop = f" at {tally.loop}" if tally.loop else ""
    amount = counted(fewest, tally.noun) + (" in all" if tally.is_cumulative else "")
    can_join = any(g.pairing == "name" for side in tally.passes for g in side.book.ledger.groups)
    return Finding(
        kind="uneven_batches",
        severity="page",
        certainty="proven",
        ranks=numbers_in(odd),
        summary=sentence(
            f"{name_ranks(short)} ran out of data first and left the loop{loop} after {amount}, "
            f"so what {name_ranks(long)} submitted next can never complete."
        ),
        advice="give every rank the same number of batches, or "
        + ("end the loop with hvd.join()." if can_join else _other_remedy(odd[0].ranks[0])),
        evidence=tuple(merged(_line(side, tally) for side in odd + rest)),
    )


def _other_remedy(rank: Rank) -> str:
    if "torch" in (rank.report.framework or ""):
        return "run the loop inside DistributedDataParallel's join()."
    return "agree on the smallest count before the loop, with an allreduce of the minimum."
