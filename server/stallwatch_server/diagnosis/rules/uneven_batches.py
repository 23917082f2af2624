"""Ranks that make different numbers of passes through a loop that holds collectives."""

from collections.abc import Iterator

from stallwatch_agent.wire.ledger import Call
from stallwatch_server.diagnosis import profiles
from stallwatch_server.diagnosis.facts.divergence import Divergence
from stallwatch_server.diagnosis.facts.early_exit import is_branch_alone, left_together
from stallwatch_server.diagnosis.facts.exits import recent_thread_error
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.facts.loop_counts import LoopCounts, count_batches, count_passes
from stallwatch_server.diagnosis.facts.paths import Construct, constructs
from stallwatch_server.diagnosis.facts.peers import (
    Peers,
    commonest,
)
from stallwatch_server.diagnosis.facts.rank_groups import (
    RankGroup,
    doing,
    is_loop,
    merged,
    numbers_in,
)
from stallwatch_server.diagnosis.hypothesis import Hypothesis
from stallwatch_server.diagnosis.kinds import Rule
from stallwatch_server.diagnosis.model import Abstention
from stallwatch_server.diagnosis.partings.forecast import forecast
from stallwatch_server.diagnosis.partings.words import (
    Account,
    condition_rows,
    even_batches_or,
    fix_for,
)
from stallwatch_server.text.words import counted, name_ranks, sentence

RULE = Rule("uneven batch counts", "data")


@RULE.explains(Divergence)
def _left_the_loop(found: Divergence, facts: Facts) -> Hypothesis | Abstention:
    if found.parting.racing_side:
        return Abstention("two threads use one group, which parted the ranks before any loop ended")
    is_guarded = any(not guard.condition.is_routine for guard in found.parting.guards)
    tally = count_batches(found.groups, trusts_lookahead=not is_guarded)
    saw_the_end = tally is not None
    if tally is None and not found.early_exit and not is_branch_alone(found.parting):
        tally = count_passes(found.groups, found.parting.first.groups)
    if tally is None:
        return Abstention("no rank has come to the end of a loop that others are still in")
    if tally.call and left_together(found.parting, tally.loop):
        return Abstention("all ranks came to the end of the loop together")
    leavers = (rank.report for group in tally.short for rank in group.ranks)
    if tally.call and any(map(recent_thread_error, leavers)):
        return Abstention("a thread has just failed, which may be how its rank left the loop")
    stayers = [group for group in tally.passes if group not in tally.short]
    around = (each for group in stayers for each in constructs(group.frames))
    loop = next((e for e in around if e.block.kind == "for" and e.where == tally.loop), None)
    if tally.call and not _is_over_batches(tally.call, loop, stayers[0]):
        return Abstention("nothing shows that the loop which some ranks have left is over batches")
    odd = _odd_ones(tally)
    short, long = sentence(name_ranks(numbers_in(tally.short))), name_ranks(numbers_in(stayers))
    name = f"the loop at {tally.loop}" if tally.loop else "the loop"
    advice = even_batches_or(fix_for("uneven_batches", *stayers[:1], *odd[:1]))
    if tally.noun == "collective" and not (loop and profiles.shows("reads_data", loop.text)):
        advice = (
            "make this loop run equally often on every rank: agree on the count before it, with "
            "an all_reduce of the minimum, or of the maximum and dummy input for the rest."
        )
    if tally.noun is None:
        summary = (
            f"{short} went on to another collective while {long} stayed in {name}. No loader was "
            "seen to end: fewer batches look like this, but so does an early stop."
        )
        advice += (
            " If the counts are equal, look for a break, or a collective that only some ranks call."
        )
    else:
        fewest = min(tally.passes[group] for group in tally.short)
        amount = counted(fewest, tally.noun) + (" in all" if tally.is_cumulative else "")
        how = "ran out of data first and left" if saw_the_end else "came first to the end of"
        summary = (
            f"{short} {how} {name} after {amount}, so what {long} submitted next can never "
            "complete."
        )
    if found.parting.first.step:
        sides = found.parting.sides
        inside = [side for side in sides if loop and loop in constructs(side.frames)]
        account = Account(found.parting, (inside or sides)[0], loop if inside else None)
        summary += f" {account.opening}."
    evidence = merged(_line(group, tally) for group in dict.fromkeys([*odd, *tally.passes]))
    if loop and loop.text:
        evidence += condition_rows(numbers_in(stayers), "stayed in", [loop])
    return Hypothesis(
        ranks=numbers_in(odd),
        summary=summary,
        advice=advice,
        evidence=tuple(evidence),
        cause_is_guess=not saw_the_end and bool(loop and loop.frame.jumps),
    )


def _is_over_batches(call: Call, loop: Construct | None, stayer: RankGroup) -> bool:
    """Tell whether steps are made in the loop, or it holds most collectives, or it reads data."""
    calls = stayer.index.ledger.calls
    step = max((s for group in stayer.index.ledger.groups for s in group.steps), default=0)
    *outer, inner = _loops_around(call)
    inside = [each for each in calls if inner in each.site.path]
    if loop and (profiles.shows("reads_data", loop.text) or _feeds_the_model(loop, stayer)):
        return True
    # Where the loop around it turns once in each step, this one goes through a step's parts.
    beside = (each for each in calls if outer and _loops_around(each)[-1:] == outer[-1:])
    if any(each.submitted >= step - each.first_step > 1 for each in beside):
        return False
    recurs = any(each.first_step < step and each.submitted > 1 for each in inside)
    return recurs or 2 * sum(each.submitted for each in inside) > sum(e.submitted for e in calls)


def _loops_around(call: Call) -> list[str]:
    return [step for step in call.site.path if is_loop(step)]


def _feeds_the_model(loop: Construct, stayer: RankGroup) -> bool:
    """A loop inside the model is over its parts, and one that counts may be generating."""
    inside = [profiles.shows("runs_model", f"{f.file}:{f.function}") for f in stayer.frames]
    is_around = any(inside) and not any(inside[: loop.depth])
    return is_around and not loop.frame.jumps and " in range(" not in loop.text


def _odd_ones(tally: LoopCounts) -> list[RankGroup]:
    """Pick those that differ from the commonest count; in a tie, the short ones."""
    most = max(tally.passes.values())
    counts = tally.lengths or {s: n if s in tally.short else most for s, n in tally.passes.items()}
    usual = commonest(count for group, count in counts.items() for _ in group.ranks)
    return [group for group, count in counts.items() if count != usual]


def _line(group: RankGroup, tally: LoopCounts) -> tuple[RankGroup, tuple[str, str], str | None]:
    passes, (one, many) = tally.passes[group], doing(group)
    if tally.noun is None:
        return group, (one, many), group.where
    amount = counted(passes, tally.noun) + (" in all" if tally.is_cumulative else "")
    if group in tally.short:
        story = (f"left the loop after {amount}",) * 2
    elif tally.noun == "batch" and not tally.is_cumulative:
        of = f" of {tally.lengths[group]:,}" if tally.lengths else ""
        verbs = ("was", "were") if group.is_past or group.call is None else ("is", "are")
        place = f"in batch {passes:,}{of}"
        story = f"{verbs[0]} {place}", f"{verbs[1]} {place}"
    else:
        story = (f"got to {amount}",) * 2
    return group, (f"{story[0]}, {one}", f"{story[1]}, {many}"), group.where or tally.loop


@RULE.explains(Peers)
def _will_part(peers: Peers, facts: Facts) -> Iterator[Hypothesis]:
    for readers in peers.loops:
        yield from forecast(readers)
