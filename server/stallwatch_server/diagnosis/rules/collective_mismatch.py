"""Ranks wait in operations that cannot pair."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from stallwatch_agent.wire.ledger import Call
from stallwatch_server.diagnosis import profiles
from stallwatch_server.diagnosis.facts.blocking import Holdup
from stallwatch_server.diagnosis.facts.divergence import Divergence
from stallwatch_server.diagnosis.facts.early_exit import EarlyExit, left_loop
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.facts.ledger_index import (
    MESSAGES,
    difference,
    signature_difference,
)
from stallwatch_server.diagnosis.facts.logged import LoggedMismatch
from stallwatch_server.diagnosis.facts.parting import Parting
from stallwatch_server.diagnosis.facts.parting_words import (
    aftermath,
    condition_lines,
    deed,
    fix_for,
    opening,
    quote,
    side_lines,
    tell,
)
from stallwatch_server.diagnosis.facts.paths import activities, activity_of, constructs
from stallwatch_server.diagnosis.facts.peers import first_odd_batch
from stallwatch_server.diagnosis.facts.rank_groups import (
    RankGroup,
    merged,
    numbers_in,
    positions,
    waiting_group,
)
from stallwatch_server.diagnosis.hypothesis import Hypothesis
from stallwatch_server.diagnosis.kinds import Rule
from stallwatch_server.diagnosis.model import Abstention, Evidence
from stallwatch_server.text.words import agree, name_ranks, sentence

RULE = Rule("mismatched collectives", "code")

_ADVICE = {
    "name": "give the tensor the same name on every rank, and submit it on all of them or on none.",
    "root": "pass the same root on every rank.",
    "shape": "give the tensor the same shape on every rank; pad it, or use an allgather.",
    "type": "convert the tensor to the same element type on every rank.",
    "group": "pass the same group on every rank that takes part.",
    "operation": "choose the operation by something that is the same on every rank.",
}
_UNSEEN_CONDITION = (
    "look for a condition on the rank or its data before these lines, and for loaders of different "
    "lengths."
)
_UNNAMED = (
    "pass name= to it. Each rank numbers its unnamed operations itself, across all process sets, "
    "and these ranks have made different numbers of them."
)


@RULE.explains(Divergence)
def _cannot_pair(found: Divergence, facts: Facts) -> Hypothesis | Abstention:
    groups = found.groups
    if all(group.call is None or group.call.needs in MESSAGES for group in groups):
        return _unmatched_messages(groups)
    parting = found.parting
    if found.needs_counts and not _is_one_ranks_own(parting):
        return Abstention("the sizes that differ are those of earlier calls")
    if parting.has_one_path:
        return _other_arguments(parting, groups)
    if side := parting.racing_side:
        return _threads_race(parting, groups, side)
    if early := found.early_exit:
        return (
            _skipped(parting, groups, early)
            if early.has_skipped
            else _stopped(parting, groups, early)
        )
    return _guarded(parting, groups) if parting.guards else _other_ways(parting, groups)


def _is_one_ranks_own(parting: Parting) -> bool:
    by_rank = [each for each in parting.guards if each.is_exclusive and each.condition.names_rank]
    return bool(parting.first.place) and len({each.side for each in by_rank}) == 1


def _blamed(parting: Parting) -> tuple[int, ...]:
    return numbers_in(group for alike in parting.blamed for group in alike)


def _both(parting: Parting, first: RankGroup) -> str:
    other = parting.other(first)
    if first is other:
        return f"{tell(parting, first)}, and it cannot pair with what came before."
    return f"{tell(parting, first)}, {'while' if other.call else 'but'} {tell(parting, other)}."


def _shared_advice(parting: Parting) -> str:
    return next((each.within for each in reversed(activities(parting.shared)) if each.within), "")


def _other_arguments(parting: Parting, now: list[RankGroup]) -> Hypothesis:
    """Explain ranks that made one call, with a different name, root, group, size or type."""
    odd, usual = parting.sides
    what = _what_differs(odd, usual)
    if what == "name" and (skipped := _skipped_name(parting, now)):
        return skipped
    evidence = side_lines(parting, now, odd)
    if what in ("shape", "type"):
        evidence += _lines(
            parting.first.groups, lambda _, c: f"passed {c.dtype or 'a tensor'} of shape {c.shape}"
        )
    advice = _ADVICE.get(what or "", "compare the arguments that each rank passes there.")
    if what == "name" and all((side.name or "").startswith("noname.") for side in (odd, usual)):
        advice = _UNNAMED
    elif what in ("shape", "type", None):
        advice = _shared_advice(parting) or advice
    differs = f" They cannot pair: the {what} differs." if what else ""
    return Hypothesis(
        ranks=_blamed(parting),
        summary=f"{opening(parting)}: {_both(parting, odd)}{differs}",
        advice=advice,
        evidence=tuple(evidence),
        cause_is_guess=what is None,
    )


def _what_differs(odd: RankGroup, usual: RankGroup) -> str | None:
    assert odd.call and usual.call
    if odd.call.op != usual.call.op:
        return "operation"
    if odd.index.group_of(odd.call).key != usual.index.group_of(usual.call).key:
        return "group"
    if odd.name != usual.name:
        return "name"
    return difference(odd.call, usual.call) or signature_difference(odd.call, usual.call)


def _skipped_name(parting: Parting, now: list[RankGroup]) -> Hypothesis | None:
    """Explain a name that all ranks submit in each step, and that some have left out once."""
    counts = {}
    for side in parting.sides:
        assert side.call
        key = side.index.group_of(side.call).key, side.call.op, side.name or ""
        own, theirs = (each.index.tensors.get(key) for each in (side, parting.other(side)))
        if own is None or theirs is None:
            return None
        counts[side] = own.submitted
    if len(set(counts.values())) == 1:
        return None
    waiter = min(counts, key=counts.__getitem__)
    ranks = parting.ranks_of(skipper := parting.other(waiter))
    branches = [e for e in constructs(waiter.frames) if e.frame.user and e.block.kind != "for"]
    return Hypothesis(
        ranks=ranks,
        summary=f'{opening(parting)}: {name_ranks(ranks)} left out "{waiter.name}" and went on, '
        f"while {tell(parting, waiter)}.",
        advice=profiles.fix("skipped_name"),
        evidence=(
            *condition_lines(ranks, "may have failed", branches[-1:]),
            *side_lines(parting, now, skipper),
        ),
    )


def _threads_race(parting: Parting, now: list[RankGroup], side: RankGroup) -> Hypothesis:
    return Hypothesis(
        ranks=_blamed(parting),
        summary=f"{opening(parting)}: two threads submit collectives to one group, in an order "
        f"that differs between ranks. In a background thread {_both(parting, side)}",
        advice=fix_for("own_group", side),
        evidence=tuple(side_lines(parting, now, side)),
    )


def _stopped(parting: Parting, now: list[RankGroup], early: EarlyExit) -> Hypothesis:
    ranks, loop = parting.ranks_of(early.leaver), early.loop
    how = ""
    if early.cut:
        of = f" of {early.cut.length:,}" if early.cut.length else ""
        how = f" with data left, at batch {early.cut.batches:,}{of} in epoch {early.cut.epoch}"
    elif early.loaders:
        how = f" after epoch {early.loaders[0].epoch}"
    if parting.first.previous and (
        before := activity_of(parting.first.previous, early.stayer.frames)
    ):
        how += f", after {before.doing}" if before.doing.partition(" ")[0].endswith("ing") else ""
    exits = early.conditions
    is_shown = early.loaders is not None
    by = ""
    if exits and loop.frame.user:
        by = (
            f" It left by {quote(exits[0])}."
            if is_shown and len(exits) == 1
            else f" It probably left by {quote(exits[0])}."
        )
    name = f"the loop at {loop.where}" if loop.frame.user else "the training loop"
    verb = "left by" if is_shown and len(exits) == 1 else "may have left by"
    conditions = condition_lines(ranks, verb, exits)
    lines = side_lines(parting, now, early.leaver)
    return Hypothesis(
        ranks=ranks,
        summary=f"{opening(parting, loop)}: {name_ranks(ranks)} left {name}{how}, while "
        f"{name_ranks(parting.ranks_of(early.stayer))} went on in it.{by}",
        advice=fix_for("stop", early.stayer, early.leaver),
        evidence=tuple(conditions + lines if loop.frame.user else lines + conditions),
        cause_is_guess=not is_shown,
    )


def _skipped(parting: Parting, now: list[RankGroup], early: EarlyExit) -> Hypothesis:
    ranks, stayer = parting.ranks_of(early.leaver), early.stayer
    name = f"the loop at {early.loop.where}" if early.loop.frame.user else "the training loop"
    skips = [each for each in early.conditions if not each.is_routine]
    by = f", probably by {quote(skips[0])}" if skips else ""
    if early.loaders:
        batch = first_odd_batch(*early.loaders) or "some batch"
        what = (
            f"took every batch, but left out collectives of {batch}{by}. Those that followed "
            f"paired with another step's, so it left {name} first"
        )
    else:
        what = (
            f"left {name} after fewer collectives. Unless it had fewer batches, it skipped one{by}"
        )
    activity = activity_of(stayer.frames, early.leaver.frames)
    in_library = not skips and early.loop.frame.user and activity and activity.skipped
    return Hypothesis(
        ranks=ranks,
        summary=f"{sentence(name_ranks(ranks))} {what}. {sentence(tell(parting, stayer))}.",
        advice=in_library or fix_for("skip", stayer, early.leaver),
        evidence=(
            *condition_lines(ranks, "may have skipped at", skips),
            *side_lines(parting, now, stayer),
        ),
        cause_is_guess=not early.loaders,
    )


def _guarded(parting: Parting, now: list[RankGroup]) -> Hypothesis:
    best = parting.guards[0]
    side, condition = best.side, best.condition
    rivals = [each.condition for each in parting.guards if each.is_as_likely_as(best)]
    is_decisive = best.is_exclusive or condition.depth < len(parting.shared)
    is_passed = side is not parting.further_side
    is_shown = is_decisive and (
        condition.names_rank or (is_passed and len(rivals) == 1 and not condition.is_routine)
    )
    taker = parting.other(side) if condition.jump else side
    ranks, other = parting.ranks_of(taker), parting.other(taker)
    verb = "took" if is_shown or not condition.jump else "may have taken"
    summary = f"{opening(parting)}: {name_ranks(ranks)} {verb} {quote(condition)}"
    if is_shown:
        summary += (
            f" and {deed(parting, taker)}. {sentence(name_ranks(parting.ranks_of(other)))} did "
            f"not, and {deed(parting, other)}."
        )
    else:
        summary += f". {sentence(_both(parting, taker))}"
    under = [each.skipped for each in activities(side.frames[condition.depth :]) if each.skipped]
    advice = under[0] if under else fix_for("guard", side)
    return Hypothesis(
        ranks=_blamed(parting),
        summary=summary + aftermath(parting),
        advice=fix_for("skip", side) if condition.is_continue else advice,
        evidence=(*condition_lines(ranks, verb, rivals), *side_lines(parting, now, side)),
        cause_is_guess=not is_shown,
    )


def _other_ways(parting: Parting, now: list[RankGroup]) -> Hypothesis:
    """Say what each side did, where no condition of the user's is seen between them."""
    odd, usual = parting.sides
    rarer_first = sorted(
        parting.sides, key=lambda side: side.call.submitted if side.call else math.inf
    )
    own = [activity_of(side.frames, parting.other(side).frames) for side in rarer_first]
    advice = _shared_advice(parting) or next((e.skipped for e in own if e and e.skipped), "")
    summary = f"{opening(parting)}: {_both(parting, odd)}{aftermath(parting)}"
    for side in (usual, odd):
        if (loop := left_loop(parting, side)) and loop.frame.user:
            summary += f" Only {name_ranks(parting.ranks_of(side))} stayed in {quote(loop)}."
            advice = advice or "give that loop the same number of passes on every rank."
    return Hypothesis(
        ranks=_blamed(parting),
        summary=summary,
        advice=advice or _UNSEEN_CONDITION,
        evidence=tuple(side_lines(parting, now, odd)),
        cause_is_guess=True,
    )


def _lines(groups: list[RankGroup], say: Callable[[RankGroup, Call], str]) -> list[Evidence]:
    return merged((g, (say(g, g.call),) * 2, g.where) for g in groups if g.call)


def _unmatched_messages(groups: list[RankGroup]) -> Hypothesis:
    waiting = [group for group in groups if group.call]
    ranks = numbers_in(waiting)
    if ended := numbers_in(group for group in groups if group.call is None):
        summary = (
            f"{name_ranks(ranks)} {agree(ranks, 'waits', 'wait')} for a message that "
            f"{name_ranks(ended)} finished without matching."
        )
        advice = "give every send its receive, with the same peer, tag and communicator."
    else:
        summary = f"{name_ranks(ranks)} wait for one another's messages{_cycle(waiting)}."
        advice = (
            "let one side send first and the other receive first, or use a combined or "
            "non-blocking call. Check also that the tags agree."
        )
    return Hypothesis(
        ranks=ranks,
        summary=sentence(summary),
        advice=advice,
        evidence=tuple(positions(groups)),
    )


def _cycle(groups: list[RankGroup]) -> str:
    peers = {group.numbers[0]: group.call.peer for group in groups if group.call}
    chain: dict[int | None, None] = {}
    rank: int | None = min(peers)
    while rank is not None and rank not in chain:
        chain[rank] = None
        rank = peers.get(rank)
    if rank is None:
        return ""
    ring = [*list(chain)[list(chain).index(rank) :], rank]
    shown = ring if len(ring) <= 9 else [*ring[:7], "...", rank]
    return f", in the cycle {' -> '.join(map(str, shown))}"


@RULE.explains(Holdup)
def _other_graph(holdup: Holdup, facts: Facts) -> Hypothesis | Abstention:
    """Explain ranks that idle inside compiled graphs which hold different collectives."""
    inside = holdup.idle_in_graphs(facts.graph)
    groups = list(map(waiting_group, inside))
    graphs: defaultdict[frozenset[str], list[RankGroup]] = defaultdict(list)
    for group in groups:
        graphs[frozenset(group.names)].append(group)
    if len(graphs) < 2 or not any(map(facts.graph.blocked_edges, inside)):
        return Abstention("no ranks run different graphs")
    sizes = {names: len(numbers_in(alike)) for names, alike in graphs.items()}
    odd, *_, usual = by_size = sorted(graphs, key=sizes.__getitem__)
    is_tie = sizes[by_size[-2]] == sizes[usual]
    ranks = numbers_in(
        group for names in graphs if is_tie or names != usual for group in graphs[names]
    )
    odd_ranks = numbers_in(graphs[odd])
    verb, names = ("holds", odd - usual) if odd - usual else ("lacks", usual - odd)
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return replace(
        holdup.found,
        ranks=ranks,
        waiting=numbers_in(groups),
        summary=sentence(
            f"{name_ranks(odd_ranks)} {agree(odd_ranks, 'runs', 'run')} another graph than "
            f'{name_ranks(numbers_in(graphs[usual]))}: it {verb} "{min(names)}"{more}.'
        ),
        advice="look for a Python branch or argument that differs between ranks. "
        + profiles.fix("same_graph"),
        evidence=tuple(positions(group for names in by_size for group in graphs[names])),
    )


@RULE.explains(LoggedMismatch)
def _mismatch_in_the_log(found: LoggedMismatch, facts: Facts) -> Hypothesis:
    return Hypothesis(
        ranks=found.ranks,
        summary=found.sign,
        advice="look for a collective under a condition on the rank or its data, and for loaders "
        "of different lengths.",
    )
