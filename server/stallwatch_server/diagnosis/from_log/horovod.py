"""Whom Horovod's stall warnings point to, which is often not whom they list.

A warning lists the ranks that have *not* submitted a tensor. When one rank runs ahead into
another collective, that is everyone else. Tensors that Horovod has cached, such as gradients,
join the list one or two warnings later, so the first warning tells only the misleading half.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from stallwatch_agent.wire.logs import Listing, StallWarning
from stallwatch_server.diagnosis.from_log.verdicts import LOOK_AT, SAME_BATCHES, SAME_ORDER, likely
from stallwatch_server.diagnosis.from_log.world import World
from stallwatch_server.diagnosis.model import Evidence, Finding
from stallwatch_server.text.words import agree, name_ranks, sentence

_GRADIENT = re.compile(r"grad|weight|bias|kernel|Distributed\w+_Allreduce", re.IGNORECASE)
_WARNINGS_UNTIL_COMPLETE = 3
_NAME_SHOWN = 44


@dataclass(frozen=True, slots=True)
class _Side:
    """Ranks that submitted the same of the stalled tensors."""

    ranks: tuple[int, ...]
    submitted: frozenset[str]
    missing: frozenset[str]

    @property
    def trains(self) -> bool:
        return _has_gradients(self.submitted)


def judge_warning(warning: StallWarning, world: World) -> Finding:
    sides = _sides(warning, world)
    evidence = [Evidence(side.ranks, _describe(side)) for side in sides]
    everyone = range(world.size)
    absent = next((side for side in sides if not side.submitted), None)
    if absent is None:
        return _judge_disagreement(sides, everyone, evidence)
    if _may_be_half_the_story(warning, absent, world):
        alone = world.without(absent.ranks)
        summary = (
            f"Horovod lists {name_ranks(absent.ranks)}, but only {name_ranks(alone)} submitted "
            f"{_name_tensors(absent.missing)}: the odd {agree(alone, 'one is', 'ones are')} not "
            "on its list. A rank that ran out of batches looks like this. If the next two "
            "warnings are the same, it is the listed ranks that are stuck."
        )
        return likely("collective_mismatch", alone, everyone, summary, SAME_ORDER, evidence)
    who = name_ranks(absent.ranks)
    summary = (
        f"{sentence(who)} submitted none of the tensors that the others wait for, so "
        f"{agree(absent.ranks, 'it is', 'they are')} held up outside Horovod: in data loading, "
        "on a lock or in slow work. The log does not say which."
    )
    return likely("blocked", absent.ranks, everyone, summary, LOOK_AT.format(ranks=who), evidence)


def describe_warning(warning: StallWarning) -> str:
    """What Horovod printed, in short."""
    verb = "ready" if warning.wording == "ready by tensor" else "missing"
    parts = [
        f"{name_ranks(listing.ranks)} {verb} for {_name_tensors(listing.tensors)}"
        for listing in warning.listings[:3]
    ]
    return "; ".join(parts) + (" and more" if len(warning.listings) > 3 else "")


def _judge_disagreement(sides: list[_Side], everyone: range, evidence: list[Evidence]) -> Finding:
    # In a tie, the side that is still in the training step has kept to the job's order.
    usual, *others = sorted(sides, key=lambda side: (len(side.ranks), side.trains), reverse=True)
    if not others or (len(others[0].ranks), others[0].trains) == (len(usual.ranks), usual.trains):
        summary = "The ranks wait for different tensors, and no side is larger than the others."
        return likely("collective_mismatch", everyone, (), summary, SAME_ORDER, evidence)
    odd = [rank for side in others for rank in side.ranks]
    who, rest = sentence(name_ranks(odd)), name_ranks(usual.ranks)
    if len(others) == 1 and others[0].trains != usual.trains:
        if usual.trains:
            summary = (
                f"{who} went on to {_name_tensors(others[0].submitted)} while {rest} still "
                f"{agree(usual.ranks, 'reduces', 'reduce')} gradients, so "
                f"{agree(odd, 'it', 'they')} probably ran out of batches first."
            )
        else:
            summary = (
                f"{who} still {agree(odd, 'reduces', 'reduce')} gradients while {rest} went on to "
                f"{_name_tensors(usual.submitted)}, so {agree(odd, 'it', 'they')} probably "
                f"{agree(odd, 'has', 'have')} more batches."
            )
        advice = SAME_BATCHES.format(join="hvd.join()")
        return likely("uneven_batches", odd, everyone, summary, advice, evidence)
    summary = (
        f"{who} submitted other tensors than {rest}. Horovod pairs tensors by name, so each side "
        "waits for the other."
    )
    return likely("collective_mismatch", odd, everyone, summary, SAME_ORDER, evidence)


def _may_be_half_the_story(warning: StallWarning, absent: _Side, world: World) -> bool:
    """Most ranks are listed, and what they submitted may still be hidden in the cache."""
    submitters = world.size - len(absent.ranks)
    # Unlisted ranks beyond the highest one may exist, so ask for more than a bare majority.
    most = len(absent.ranks) > submitters * (1 if world.exact else 2)
    return (
        most
        and warning.wording == "missing by rank"
        and warning.repeats < _WARNINGS_UNTIL_COMPLETE
        and not _has_gradients(absent.missing)
    )


def _sides(warning: StallWarning, world: World) -> list[_Side]:
    listings = warning.listings
    everything = frozenset(name for listing in listings for name in listing.tensors)
    if warning.wording == "missing by rank":
        tensors_of = _with_hidden_names(listings, everything, world)
    else:
        tensors_of = [frozenset(listing.tensors) for listing in listings]
    indexes_of: dict[int, list[int]] = defaultdict(list)
    for index, listing in enumerate(listings):
        for rank in listing.ranks:
            indexes_of[rank].append(index)
    ranks_of: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for rank in range(world.size):
        ranks_of[tuple(indexes_of.get(rank, ()))].append(rank)
    sides: dict[frozenset[str], list[int]] = defaultdict(list)
    for indexes, ranks in ranks_of.items():
        listed = frozenset(name for index in indexes for name in tensors_of[index])
        sides[everything - listed if warning.wording == "ready by tensor" else listed] += ranks
    return [
        _Side(tuple(sorted(ranks)), everything - missing, missing)
        for missing, ranks in sides.items()
    ]


def _with_hidden_names(
    listings: tuple[Listing, ...], everything: frozenset[str], world: World
) -> list[frozenset[str]]:
    """A list is cut after six names. It may hide a later one, if another rank submitted that."""
    hideable = [
        {name for name in everything if listing.cut and name > listing.tensors[-1]}
        for listing in listings
    ]
    submitted: set[str] = set()
    if sum(len(listing.ranks) for listing in listings) < world.size:
        submitted |= everything
    for listing, names in zip(listings, hideable, strict=True):
        submitted |= everything - names - set(listing.tensors)
    return [
        frozenset(listing.tensors) | (names & submitted)
        for listing, names in zip(listings, hideable, strict=True)
    ]


def _has_gradients(tensors: Collection[str]) -> bool:
    return any(_GRADIENT.search(name) and "broadcast" not in name.lower() for name in tensors)


def _describe(side: _Side) -> str:
    if not side.submitted:
        return f"did not submit {_name_tensors(side.missing)}"
    return f"submitted {_name_tensors(side.submitted)}"


def _name_tensors(tensors: Collection[str]) -> str:
    name = min(tensors)
    if len(name) > _NAME_SHOWN:
        name = f"{name[: _NAME_SHOWN // 2]}…{name[-_NAME_SHOWN // 2 :]}"
    return f'"{name}"' + (" and others" if len(tensors) > 1 else "")
