"""Which members have not submitted a collective."""

from stallwatch_agent.wire.ledger import Call, Group, Wait
from stallwatch_server.diagnosis.waits.book import Book, completed, difference
from stallwatch_server.diagnosis.waits.cohorts import Cohorts
from stallwatch_server.diagnosis.waits.gate import Gate

_NAMES_REMEMBERED = 64
"""A ledger leaves out a name that has completed only once this many others have followed."""


def by_order(cohorts: Cohorts, group: Group, call: Call, number: int) -> Gate:
    members, unwatched = cohorts.members(group)
    gate = Gate(unwatched=unwatched, sure=group.exact and not call.soft)
    needs_few = call.needs != "all"
    for cohort, ranks in members.items():
        theirs = cohort.book.groups.get(group.key)
        clashes = _clashes(cohort.book, group.key, call, number)
        if not clashes and theirs is not None and theirs.submitted >= number:
            continue
        if call.needs == "root":
            ranks = [rank for rank in ranks if rank.number == call.peer]
        if ranks:
            gate.absent[cohort] = ranks
            gate.sure &= cohort.book.is_exact_in(group.key) and cohort.has_ledger
            needs_few &= not clashes and call.needs != "root"
    gate.sure &= not needs_few
    if group.remote:
        _keep_remote(gate, group)
    if call.needs == "root" and not gate.absent:
        # The data may still have to come through other members.
        relayed = by_order(cohorts, group, _needing_all(call), number)
        relayed.sure = False
        return relayed
    return gate


def _keep_remote(gate: Gate, group: Group) -> None:
    """On an intercommunicator, an operation may complete without the ranks of its own side."""
    runs = [range(*run) for run in group.remote]
    remote = {
        cohort: across
        for cohort, ranks in gate.absent.items()
        if (across := [rank for rank in ranks if any(rank.number in run for run in runs)])
    }
    gate.absent, gate.sure = remote or gate.absent, gate.sure and bool(remote)


def _needing_all(call: Call) -> Call:
    return Call(
        group=call.group, op=call.op, needs="all", site=call.site, submitted=1, peer=call.peer
    )


def _clashes(book: Book, key: str, call: Call, number: int) -> bool:
    """It has submitted something else in this place."""
    theirs = book.call_at(key, number)
    if theirs is None or difference(call, theirs) is None:
        return False
    # MPI pairs an operation with the next of its kind, whatever lies in between.
    waited = (book.call_of(wait) for wait in book.main.waits)
    return not any(
        book.group_of(other).key == key and difference(call, other) is None for other in waited
    )


def by_name(cohorts: Cohorts, book: Book, wait: Wait) -> Gate:
    if wait.name is None:
        return Gate()  # The framework has yet to take the operation, which needs no other rank.
    call = book.call_of(wait)
    group = book.group_of(call)
    members, unwatched = cohorts.members(group)
    gate = Gate(unwatched=unwatched, sure=group.exact and not call.soft)
    for cohort, ranks in members.items():
        other = cohort.book
        lead = other.joins[group.key] - book.joins[group.key]
        if other is book or lead > 0 or (lead == 0 and _has_submitted(other, group, call, wait)):
            continue
        gate.absent[cohort] = ranks
        gate.sure &= lead == 0 and cohort.has_ledger and other.is_exact_in(group.key)
        is_listed = (group.key, call.op, wait.name) in other.tensors
        gate.sure &= is_listed or not _may_have_forgotten(other, book, group.key)
    return gate


def _has_submitted(book: Book, group: Group, call: Call, wait: Wait) -> bool:
    if book.is_joining(group.key):
        return True
    tensors = book.tensors.get((group.key, call.op, wait.name or ""))
    if tensors is None or call.needs == "join":
        return False
    return tensors.pending or tensors.submitted >= wait.number


def _may_have_forgotten(other: Book, waiter: Book, key: str) -> bool:
    done = sum(map(completed, waiter.calls_in(key)))
    theirs = other.calls_in(key)
    is_far_ahead = sum(call.submitted for call in theirs) >= done + _NAMES_REMEMBERED
    return is_far_ahead and sum(map(completed, theirs)) > done
