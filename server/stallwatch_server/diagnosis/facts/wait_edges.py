"""The edges of the wait graph: which members have not submitted a collective."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from stallwatch_agent.wire.ledger import Call, Group, Wait
from stallwatch_server.diagnosis.facts.cohorts import Cohorts, Ranks
from stallwatch_server.diagnosis.facts.ledger_index import (
    LedgerIndex,
    Pairing,
    completed,
    difference,
)

_NAMES_REMEMBERED = 64
"""A ledger leaves out a name that has completed only once this many others have followed."""


@dataclass(eq=False)
class WaitEdge:
    """What one wait needs in order to end."""

    absent: Ranks = field(default_factory=dict)
    """Those that have not submitted their part."""
    any_of: bool = False
    """One of them is enough."""
    unwatched: bool = False
    """It also needs, or can be ended by, ranks of which nothing is known."""
    sure: bool = True
    """False where the wait might end without the absent ones."""
    is_final: bool = False
    """One of them has submitted something else in its place, or has ended."""

    @property
    def is_satisfied(self) -> bool:
        return not self.absent and not self.unwatched


def by_order(cohorts: Cohorts, group: Group, call: Call, number: int, own: Pairing) -> WaitEdge:
    members, unwatched = cohorts.members(group)
    edge = WaitEdge(unwatched=unwatched, sure=group.exact and not call.soft)
    needs_few = call.needs != "all"
    for cohort, ranks in members.items():
        theirs = cohort.index.groups.get(group.key)
        clashes = _clashes(cohort.index, group, call, number, own)
        if not clashes and theirs is not None and theirs.submitted >= number:
            continue
        if call.needs == "root":
            ranks = [rank for rank in ranks if rank.number == call.peer]
        if ranks:
            edge.absent[cohort] = ranks
            edge.sure &= cohort.index.is_exact_in(group.key) and cohort.has_ledger
            edge.is_final |= clashes or cohort.has_ended
            # It may have queued its part on another stream.
            edge.sure &= clashes or not (theirs and theirs.has_queued)
            needs_few &= not clashes and call.needs != "root"
    edge.sure &= not needs_few
    if group.remote:
        _keep_remote(edge, group)
    if call.needs == "root" and not edge.absent:
        # The data may still have to come through other members.
        relayed = by_order(cohorts, group, replace(call, needs="all", soft=False), number, own)
        relayed.sure = False
        return relayed
    return edge


def _keep_remote(edge: WaitEdge, group: Group) -> None:
    """On an intercommunicator, an operation may complete without the ranks of its own side."""
    runs = [range(*run) for run in group.remote]
    remote = {
        cohort: across
        for cohort, ranks in edge.absent.items()
        if (across := [rank for rank in ranks if any(rank.number in run for run in runs)])
    }
    edge.absent, edge.sure = remote or edge.absent, edge.sure and bool(remote)


def _clashes(index: LedgerIndex, group: Group, call: Call, number: int, own: Pairing) -> bool:
    """It has submitted something else in this place."""
    key = group.key
    theirs = index.pairing_at(key, number)
    if theirs is None or not theirs.clashes_with(own):
        return False
    if group.on_device:
        return True
    # MPI pairs an operation with the next of its kind, whatever lies in between.
    waited = (index.call_of(wait) for wait in index.main.waits)
    return not any(
        index.group_of(other).key == key and difference(call, other) is None for other in waited
    )


def by_name(cohorts: Cohorts, index: LedgerIndex, wait: Wait) -> WaitEdge:
    if wait.name is None:
        return WaitEdge()  # The framework has yet to take the operation, which needs no other rank.
    call = index.call_of(wait)
    group = index.group_of(call)
    members, unwatched = cohorts.members(group)
    edge = WaitEdge(unwatched=unwatched, sure=group.exact and not call.soft)
    for cohort, ranks in members.items():
        other = cohort.index
        lead = other.joins[group.key] - index.joins[group.key]
        if other is index or lead > 0 or (lead == 0 and _has_submitted(other, group, call, wait)):
            continue
        edge.absent[cohort] = ranks
        edge.sure &= lead == 0 and cohort.has_ledger and other.is_exact_in(group.key)
        # One that is pending there may be an earlier one, or the counts may have drifted apart.
        listed = other.tensors.get((group.key, call.op, wait.name))
        edge.sure &= not (
            listed.pending if listed else _may_have_forgotten(other, index, group.key)
        )
    return edge


def _has_submitted(index: LedgerIndex, group: Group, call: Call, wait: Wait) -> bool:
    if index.is_joining(group.key):
        return True
    tensors = index.tensors.get((group.key, call.op, wait.name or ""))
    if tensors is None or call.needs == "join":
        return False
    return tensors.submitted >= wait.number


def _may_have_forgotten(other: LedgerIndex, waiter: LedgerIndex, key: str) -> bool:
    done = sum(map(completed, waiter.calls_in(key)))
    theirs = other.calls_in(key)
    is_far_ahead = sum(call.submitted for call in theirs) >= done + _NAMES_REMEMBERED
    return is_far_ahead and sum(map(completed, theirs)) > done
