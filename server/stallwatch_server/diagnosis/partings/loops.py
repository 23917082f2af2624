"""Ranks that are out of a loop first, because they stopped early or skipped a batch."""

from stallwatch_server.diagnosis.facts.early_exit import EarlyExit
from stallwatch_server.diagnosis.facts.parting import Parting
from stallwatch_server.diagnosis.facts.paths import activity_of
from stallwatch_server.diagnosis.facts.peers import first_odd_batch
from stallwatch_server.diagnosis.facts.rank_groups import RankGroup
from stallwatch_server.diagnosis.hypothesis import Hypothesis
from stallwatch_server.diagnosis.partings.words import (
    Account,
    condition_rows,
    fix_for,
    quote,
    switch_rows,
)
from stallwatch_server.text.words import sentence


def _name(early: EarlyExit) -> str:
    return f"the loop at {early.loop.where}" if early.loop.frame.user else "the training loop"


def _moment(parting: Parting, early: EarlyExit) -> str:
    words = ""
    if cut := early.cut:
        of = f" of {cut.length:,}" if cut.length else ""
        words = f" with data left, at batch {cut.batches:,}{of} in epoch {cut.epoch}"
    elif early.loaders:
        words = f" after epoch {early.loaders[0].epoch}"
    before = activity_of(parting.first.previous or (), early.stayer.frames)
    if before and not early.loop.frame.user and not before.doing.startswith("in "):
        words += f", after {before.doing}"
    return words


def stopped(parting: Parting, now: list[RankGroup], early: EarlyExit) -> Hypothesis:
    account, ranks = Account(parting, early.stayer, early.loop), parting.ranks_of(early.leaver)
    exits, is_users = early.conditions, early.loop.frame.user
    is_only_way = early.loaders is not None and len(exits) == 1
    summary = (
        f"{account.opening}: {account.who(early.leaver)} left {_name(early)}"
        f"{_moment(parting, early)}, while {account.who(early.stayer)} went on in it."
    )
    if exits and is_users:
        summary += f" The way out {'is' if is_only_way else 'was probably'} {quote(exits[0])}."
    advice = fix_for("stop", early.stayer, early.leaver)
    conditions = condition_rows(ranks, "left by" if is_only_way else "may have left by", exits)
    switches = [] if is_users else switch_rows(ranks, early.leaver, advice)
    rows = sorted(account.rows(now), key=lambda row: row.ranks[0] not in ranks)
    return Hypothesis(
        ranks=ranks,
        summary=summary,
        advice=advice,
        evidence=(*switches, *conditions, *rows),
        cause_is_guess=early.loaders is None or (is_users and not exits),
    )


def skipped(parting: Parting, now: list[RankGroup], early: EarlyExit) -> Hypothesis:
    stayer, leaver = early.stayer, early.leaver
    account, ranks = Account(parting, stayer, early.loop), parting.ranks_of(leaver)
    skips = [each for each in early.conditions if not each.is_routine]
    by = f", probably by {quote(skips[0])}" if skips else ""
    is_inner = not early.loaders and early.is_inside_a_library_call
    if early.loaders:
        batch = first_odd_batch(*early.loaders) or "one of them"
        what = (
            f"took every batch, but left out collectives of {batch}{by}. Those that followed "
            f"paired with another step's, until {_name(early)} ended"
        )
    else:
        noun = "pass" if is_inner else "batch"
        what = (
            f"left {_name(early)} after fewer collectives: a {noun} is missing, or was skipped{by}"
        )
    activity = activity_of(stayer.frames, leaver.frames)
    in_library = (is_inner or not skips) and early.loop.frame.user and activity and activity.skipped
    advice = in_library or fix_for("skip", stayer, leaver)
    causes = condition_rows(ranks, "may have skipped at", skips) or switch_rows(
        ranks, leaver, advice
    )
    return Hypothesis(
        ranks=ranks,
        summary=f"{sentence(account.who(leaver))} {what}. "
        f"{sentence(account.who(stayer))} {account.deed(stayer)}.",
        advice=advice,
        evidence=(*causes, *account.rows(now)),
        cause_is_guess=not early.loaders,
    )
