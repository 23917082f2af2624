"""Ranks that made different calls: under a condition, in two threads, or for no reason in sight."""

import math

from stallwatch_server.diagnosis.facts.early_exit import left_loop
from stallwatch_server.diagnosis.facts.parting import Parting
from stallwatch_server.diagnosis.facts.paths import activities, activity_of, where
from stallwatch_server.diagnosis.facts.rank_groups import RankGroup
from stallwatch_server.diagnosis.hypothesis import Hypothesis
from stallwatch_server.diagnosis.model import Evidence
from stallwatch_server.diagnosis.partings.words import (
    Account,
    condition_rows,
    fix_for,
    name_function,
    quote,
    switch_rows,
)
from stallwatch_server.text.words import sentence

_SAME_ITEMS = (
    "give that loop the same items on every rank, with a neutral value where a rank has none."
)
_UNSEEN_CONDITION = (
    "look before these lines for a condition on the rank or its data, for a stop that only some "
    "ranks decide on, and for loaders of different lengths."
)


def threads_race(parting: Parting, now: list[RankGroup], side: RankGroup) -> Hypothesis:
    account = Account(parting, side)
    return Hypothesis(
        ranks=parting.blamed_ranks,
        summary=f"{account.opening}: two threads submit collectives to one group, in an order "
        f"that differs between ranks. In a background thread {account.both}",
        advice=fix_for("own_group", side),
        evidence=tuple(account.rows(now)),
    )


def guarded(parting: Parting, now: list[RankGroup]) -> Hypothesis:
    best = parting.guards[0]
    side, condition = best.side, best.condition
    account = Account(parting, side, condition)
    rivals = [each.condition for each in parting.guards if each.is_as_likely_as(best)]
    is_decisive = best.is_exclusive or condition.depth < len(parting.shared)
    is_only = side is not parting.further_side and len(rivals) == 1 and not condition.is_routine
    is_shown = is_decisive and (condition.names_rank or is_only)
    taker = parting.other(side) if condition.jump else side
    other, verb = (
        parting.other(taker),
        "took" if is_shown or not condition.jump else "may have taken",
    )
    summary = f"{account.opening}: {account.who(taker)} {verb} {quote(condition)}"
    rows = condition_rows(parting.ranks_of(taker), verb, rivals)
    if not condition.frame.user:
        wrapped = next(frame for frame in side.frames[condition.depth :] if frame.user)
        summary += f", which guards {name_function(wrapped)},"
        rows.insert(
            0,
            Evidence(parting.ranks_of(side), f"alone ran {name_function(wrapped)}", where(wrapped)),
        )
    if is_shown:
        summary += (
            f" and {account.deed(taker)}. {sentence(account.who(other))} did not, and "
            f"{account.deed(other)}."
        )
    else:
        summary += f". {sentence(account.both)}"
    under = [each.skipped for each in activities(side.frames[condition.depth :]) if each.skipped]
    advice = under[0] if under else fix_for("guard", side)
    if under and not condition.names_rank:
        advice += f" {fix_for('agree', side)}"
    return Hypothesis(
        ranks=parting.blamed_ranks,
        summary=summary + account.aftermath,
        advice=fix_for("skip", side) if condition.is_continue else advice,
        evidence=(*rows, *account.rows(now)),
        cause_is_guess=not is_shown,
    )


def other_ways(parting: Parting, now: list[RankGroup]) -> Hypothesis:
    """Say what each side did, where no condition of the user's is seen between them."""
    odd, usual = parting.sides
    account, advice = Account(parting, odd), parting.advice_within or _advice_on_skipping(parting)
    summary = f"{account.opening}: {account.both}{account.aftermath}"
    ranks = parting.blamed_ranks
    for side in (usual, odd):
        if (loop := left_loop(parting, side)) and loop.frame.user:
            summary += f" Only {account.who(side)} stayed in {quote(loop)}."
            advice = advice or "give that loop the same number of passes on every rank."
            other = parting.other(side)
            if _is_routine(side) and _is_routine(other) and not loop.frame.jumps:
                advice = _SAME_ITEMS
                ranks = parting.ranks_of(other) if len(parting.blamed) > 1 else ranks
    skips = condition_rows(parting.ranks_of(odd), "may have skipped", parting.passed_by(odd))
    return Hypothesis(
        ranks=ranks,
        summary=summary,
        advice=advice or _UNSEEN_CONDITION,
        evidence=(*skips, *switch_rows(parting.blamed_ranks, odd, advice), *account.rows(now)),
        cause_is_guess=True,
    )


def _is_routine(side: RankGroup) -> bool:
    return side.call is not None and side.call.submitted > 2


def _advice_on_skipping(parting: Parting) -> str:
    """Advise on the rarer side's library call. Only histories show that the other left it out."""
    sides = sorted(parting.sides, key=lambda side: side.call.submitted if side.call else math.inf)
    has_source = any(frame.source for side in sides for frame in side.frames)
    if not has_source or not all(side.is_counted for side in sides):
        return ""
    own = (activity_of(side.frames, parting.other(side).frames) for side in sides)
    return next((each.skipped for each in own if each and each.skipped), "")
