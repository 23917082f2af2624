"""Finds whom Horovod's stall warnings point to, which is often not whom they list.

A warning lists the ranks that have *not* submitted a tensor. When one rank runs ahead into
another collective, that is everyone else. Tensors that Horovod has cached, such as gradients,
join the list one or two warnings later, so the first warning tells only the misleading half.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from stallwatch_agent.wire.logs import Listing, StallWarning
from stallwatch_server.diagnosis import profiles
from stallwatch_server.diagnosis.facts.log_places import Place, divergence_of
from stallwatch_server.diagnosis.facts.logged import (
    Absent,
    Late,
    LoggedMismatch,
    LoggedWorld,
)
from stallwatch_server.diagnosis.hypothesis import Situation
from stallwatch_server.diagnosis.model import Evidence
from stallwatch_server.text.words import agree, name_ranks

_WARNINGS_UNTIL_COMPLETE = 3
_NAME_SHOWN = 44


@dataclass(frozen=True, slots=True)
class _Submitters:
    """Ranks that submitted the same of the stalled tensors."""

    ranks: tuple[int, ...]
    submitted: frozenset[str]
    missing: frozenset[str]


def situation_of_warning(
    warning: StallWarning, before: StallWarning | None, world: LoggedWorld
) -> Situation:
    """``before`` is the previous warning, if that was about the same stall."""
    groups = _submitters(warning, world)
    absent = next((group for group in groups if not group.submitted), None)
    found: Situation
    if absent is None:
        # Gradients come in bulk, so a metric that is named like one is outnumbered.
        counts = [len(s.submitted) if _has_gradients(s.submitted) else 0 for s in groups]
        places = [
            Place(group.ranks, _name_tensors(group.submitted), trains=0 < count == max(counts))
            for group, count in zip(groups, counts, strict=True)
        ]
        found = divergence_of(places, "horovod")
    elif came := _latecomers(warning, before, absent, world):
        sign = (
            f"Horovod still waits for {name_ranks(absent.ranks)}, but {name_ranks(came)} came "
            f"after the warning before. The set shrinks, so {name_ranks(absent.ranks)} may be "
            "slow rather than stuck."
        )
        found = Late(ranks=absent.ranks, sign=sign)
    elif _may_be_half_the_story(warning, absent, world):
        alone = world.without(absent.ranks)
        sign = (
            f"Horovod lists {name_ranks(absent.ranks)}, but only {name_ranks(alone)} submitted "
            f"{_name_tensors(absent.missing)}: the odd {agree(alone, 'one is', 'ones are')} not "
            "on its list. A rank that ran out of batches looks like this. If the next two "
            "warnings are the same, it is the listed ranks that are stuck."
        )
        found = LoggedMismatch(ranks=alone, sign=sign)
    else:
        sign = "submitted none of the tensors that the others wait for"
        found = Absent(ranks=absent.ranks, sign=sign)
    evidence = tuple(Evidence(group.ranks, _describe(group)) for group in groups)
    return replace(found, waiting=tuple(range(world.size)), evidence=evidence)


def describe_warning(warning: StallWarning) -> str:
    """Say what Horovod printed, in short."""
    verb = "ready" if warning.wording == "ready by tensor" else "missing"
    parts = [
        f"{name_ranks(listing.ranks)} {verb} for {_name_tensors(listing.tensors)}"
        for listing in warning.listings[:3]
    ]
    return "; ".join(parts) + (" and more" if len(warning.listings) > 3 else "")


def _latecomers(
    warning: StallWarning, before: StallWarning | None, absent: _Submitters, world: LoggedWorld
) -> set[int]:
    """List the ranks that have submitted since the last warning, unless that was long ago."""
    if before is None or warning.repeats >= _WARNINGS_UNTIL_COMPLETE or warning.shutdown:
        return set()
    earlier = _submitters(before, world)
    missed = {rank for group in earlier if not group.submitted for rank in group.ranks}
    # Ranks may also leave the list of absentees because their own tensors now show in it.
    is_same = absent.missing <= {name for group in earlier for name in group.missing}
    return missed.difference(absent.ranks) if is_same and missed > set(absent.ranks) else set()


def _may_be_half_the_story(warning: StallWarning, absent: _Submitters, world: LoggedWorld) -> bool:
    """Tell whether most ranks are listed, and what they submitted may be hidden in the cache."""
    submitters = world.size - len(absent.ranks)
    # Unlisted ranks beyond the highest one may exist, so ask for more than a bare majority.
    most = len(absent.ranks) > submitters * (1 if world.exact else 2)
    return (
        most
        and warning.wording == "missing by rank"
        and warning.repeats < _WARNINGS_UNTIL_COMPLETE
        and not (len(absent.missing) > 1 and _has_gradients(absent.missing))
    )


def _submitters(warning: StallWarning, world: LoggedWorld) -> list[_Submitters]:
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
    groups: dict[frozenset[str], list[int]] = defaultdict(list)
    for indexes, ranks in ranks_of.items():
        listed = frozenset(name for index in indexes for name in tensors_of[index])
        groups[everything - listed if warning.wording == "ready by tensor" else listed] += ranks
    return [
        _Submitters(tuple(sorted(ranks)), everything - missing, missing)
        for missing, ranks in groups.items()
    ]


def _with_hidden_names(
    listings: tuple[Listing, ...], everything: frozenset[str], world: LoggedWorld
) -> list[frozenset[str]]:
    """Complete the lists that were cut after six names, from what other ranks submitted."""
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
    return any(profiles.shows("gradient", name) for name in tensors)


def _describe(group: _Submitters) -> str:
    if not group.submitted:
        return f"did not submit {_name_tensors(group.missing)}"
    return f"submitted {_name_tensors(group.submitted)}"


def _name_tensors(tensors: Collection[str]) -> str:
    name = min(tensors)
    if len(name) > _NAME_SHOWN:
        name = f"{name[: _NAME_SHOWN // 2]}…{name[-_NAME_SHOWN // 2 :]}"
    return f'"{name}"' + (" and others" if len(tensors) > 1 else "")
