"""Lines up what NCCL's plugin says on each rank: never called, never started, or in transit."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from stallwatch_agent.wire.nccl import Communicator, Operation, Peer
from stallwatch_server.diagnosis.facts import fabric
from stallwatch_server.diagnosis.facts.blocking import BlockingRanks, NobodyMissing
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.facts.rank_groups import positions
from stallwatch_server.diagnosis.hypothesis import Situation
from stallwatch_server.diagnosis.model import Evidence, Job, Quiet, Rank, numbers_of
from stallwatch_server.text.words import agree

_LINES_LISTED = 4
_ALL_PEERS_KNOWN = 16
"""With fewer, the plugin is sure to have had room for another."""


@dataclass(frozen=True, kw_only=True)
class NotStarted(Situation):
    """These ranks have enqueued what others have begun, and their GPUs have not come to it."""

    behind: list[Rank]


@dataclass(frozen=True, kw_only=True)
class NcclMismatch(Situation):
    is_cycle: bool = False
    """Each waits for a rank that is in another operation. Otherwise they differ in one."""


@dataclass(frozen=True, kw_only=True)
class NeverCalled(Situation):
    """These ranks have ended without calling what the others wait in."""


class _Member(NamedTuple):
    rank: Rank
    view: Communicator

    def peer(self, number: int) -> Peer | None:
        return next((peer for peer in self.view.peers if peer.rank == number), None)


def _name(operation: Operation, with_arguments: bool = False) -> str:
    if operation.is_message:
        return f"NCCL {operation.op}"
    root = f" with root {operation.peer}" if operation.op in ("broadcast", "reduce") else ""
    arguments = f" of {operation.bytes:,} bytes{root}" if with_arguments else ""
    return f"NCCL {operation.op}{arguments} (collective {operation.number:,} of its communicator)"


def _lines(said: dict[Rank, str]) -> tuple[Evidence, ...]:
    alike: defaultdict[str, list[Rank]] = defaultdict(list)
    for rank, text in said.items():
        alike[text].append(rank)
    lines = sorted(alike.items(), key=lambda line: len(line[1]))[:_LINES_LISTED]
    return tuple(Evidence(numbers_of(ranks), text) for text, ranks in lines)


@dataclass
class _Lineup:
    """By rank, the operation that it has not called, has not started or differs in."""

    absent: dict[Rank, Operation] = field(default_factory=dict)
    behind: dict[Rank, Operation] = field(default_factory=dict)
    differing: dict[Rank, Operation] = field(default_factory=dict)
    in_transit: list[dict[int, _Member]] = field(default_factory=list)

    def add(self, members: dict[int, _Member]) -> None:
        pending = [(each, op) for each in members.values() for op in each.view.pending]
        collectives = [op for _, op in pending if not op.is_message]
        is_met = bool(collectives) and self._add_collective(members, collectives)
        for member, message in pending:
            if message.is_message and message.number and message.peer in members:
                is_met |= self._add_message(member, message, members[message.peer])
        if is_met:
            self.in_transit.append(members)

    def _add_collective(self, members: dict[int, _Member], pending: list[Operation]) -> bool:
        """Judge the oldest pending one, and say whether all members have begun it."""
        oldest = min(pending, key=lambda each: (each.number, not each.has_started))
        has_begun = any(each.has_started for each in pending)
        there, is_met = {}, True
        for rank, view in members.values():
            there[rank] = next((op for op in view.recent if op.number == oldest.number), None)
            if view.collectives < oldest.number:
                self.absent[rank], is_met = oldest, False
            elif (own := there[rank]) and own in view.pending and not own.has_started:
                is_met = False
                if has_begun and not view.has_begun:
                    self.behind[rank] = own
        known = {rank: op for rank, op in there.items() if op}
        if not self.differing and len({(op.op, op.bytes, op.peer) for op in known.values()}) > 1:
            self.differing = known
        return is_met and has_begun and len(members) == next(iter(members.values())).view.size

    def _add_message(self, own: _Member, message: Operation, other: _Member) -> bool:
        counts, is_send = other.peer(own.view.rank), message.op == "send"
        made = 0 if counts is None else counts.receives if is_send else counts.sends
        match = Operation("recv" if is_send else "send", message.number, 0, own.view.rank, False)
        if made < message.number:
            if counts or len(other.view.peers) < _ALL_PEERS_KNOWN:
                self.absent[other.rank] = match
            return False
        if message.has_started and other.view.pending and not other.view.has_begun:
            self.behind[other.rank] = match
        return message.has_started and any(
            op.has_started and (op.op, op.number, op.peer) == (match.op, match.number, match.peer)
            for op in other.view.pending
        )


def _lost_data(members: dict[int, _Member]) -> Iterator[tuple[Rank, Rank]]:
    """Yield each sender and receiver between which data was sent, is awaited and has not come."""
    missing = {
        (peer.rank, number): peer.steps_received
        for number, receiver in members.items()
        for peer in receiver.view.peers
        if receiver.view.pending and peer.steps_received < peer.steps_awaited
    }
    for number, sender in members.items():
        for peer in sender.view.peers:
            if missing.get((number, peer.rank), peer.steps_sent) < peer.steps_sent:
                yield sender.rank, members[peer.rank].rank


def _stuck_in_transit(members: dict[int, _Member], found: Situation) -> NobodyMissing:
    links = list(_lost_data(members))
    ends = Counter(rank for link in links for rank in link)
    most = max(ends.values(), default=0)
    # A dead node or port shows on all of its links, and at their other ends on one each.
    suspects = [rank for rank, count in ends.items() if count == most]
    is_flowing = fabric.is_flowing(each.rank for each in members.values())
    lines = (
        Evidence((sender.number,), f"sent data that has not reached rank {receiver.number}")
        for sender, receiver in links[:_LINES_LISTED]
    )
    return NobodyMissing(
        waiting=found.waiting,
        evidence=(*lines, *found.evidence),
        stalled_s=found.stalled_s,
        outlook="working" if is_flowing else "waiting",
        is_flowing=is_flowing,
        has_started=True,
        loses_data=bool(links),
        suspects=tuple(suspects or (each.rank for each in members.values())),
    )


def _mismatch(differing: dict[Rank, Operation], found: Situation) -> NcclMismatch:
    said = {rank: f"called {_name(op, with_arguments=True)}" for rank, op in differing.items()}
    (usual, most), (_, second) = Counter(said.values()).most_common(2)
    odd = (rank for rank, text in said.items() if text != usual or most == second)
    return NcclMismatch(
        ranks=numbers_of(odd),
        waiting=found.waiting,
        evidence=_lines(said),
        stalled_s=found.stalled_s,
    )


def _awaiting(absent: dict[Rank, Operation], found: Situation) -> Situation:
    lines = _lines({rank: f"never called {_name(op)}" for rank, op in absent.items()})
    evidence, stalled_s = (*lines, *found.evidence), found.stalled_s or 0.0
    if ended := [rank for rank in absent if rank.report.stage in ("finalizing", "exited")]:
        ranks = numbers_of(ended)
        return NeverCalled(
            ranks=ranks, waiting=found.waiting, evidence=evidence, stalled_s=stalled_s
        )
    stalled_s = min(stalled_s, *(rank.report.silent_s for rank in absent))
    return BlockingRanks(
        blocking=list(absent), waiting=found.waiting, evidence=evidence, stalled_s=stalled_s
    )


def _positions(waiting: dict[Rank, Operation], facts: Facts) -> tuple[Evidence, ...]:
    if facts.waiting:
        return tuple(positions(facts.waiting))
    lines = _lines({rank: _name(op) for rank, op in waiting.items()})
    return tuple(replace(e, what=f"{agree(e.ranks, 'waits', 'wait')} in {e.what}") for e in lines)


def _communicators(job: Job) -> list[dict[int, _Member]]:
    found: defaultdict[str, dict[int, _Member]] = defaultdict(dict)
    for rank in job.ranks.values():
        for view in rank.report.nccl:
            found[view.id][view.rank] = _Member(rank, view)
    return list(found.values())


def _line_up(communicators: list[dict[int, _Member]]) -> _Lineup:
    lineup = _Lineup()
    for members in communicators:
        lineup.add(members)
    return lineup


def is_awaited_in_nccl(rank: Rank, job: Job) -> bool:
    return bool(rank.report.nccl) and rank in _line_up(_communicators(job)).absent


def find_in_nccl(facts: Facts) -> Iterator[Situation | Quiet]:
    """Where the probe sees who is missing, it knows the lines too, and is left to say so."""
    communicators = _communicators(facts.job)
    members = [each for one in communicators for each in one.values()]
    running = {each.rank for each in members if each.view.has_begun}
    waiting = {r: v.pending[0] for r, v in members if v.pending and r.report.stage != "exited"}
    if not waiting or facts.lifecycle.overdue:
        return
    stalled_s = min(rank.report.silent_s for rank in waiting)
    if stalled_s < facts.thresholds.usual_s:
        if not facts.waiting:
            yield facts.thresholds.usual_pause("NCCL has completed nothing", stalled_s)
        return
    lineup = _line_up(communicators)
    found = Situation(
        waiting=numbers_of(waiting), evidence=_positions(waiting, facts), stalled_s=stalled_s
    )
    survived_s = max(facts.usual.lasted_s(rank.report) for rank in waiting)
    grace_s = facts.thresholds.as_before(survived_s)
    absent = {rank: op for rank, op in lineup.absent.items() if rank not in waiting}
    behind = {rank: op for rank, op in lineup.behind.items() if rank not in running}
    if lineup.differing:
        yield _mismatch(lineup.differing, found)
    elif absent:
        if not facts.waiting:
            yield _awaiting(absent, found)
    elif behind:
        lines = _lines(
            {r: f"enqueued {_name(op)}, which has not started" for r, op in behind.items()}
        )
        rest = _positions({r: op for r, op in waiting.items() if r not in behind}, facts)
        yield NotStarted(
            behind=list(behind),
            waiting=found.waiting,
            evidence=(*lines, *rest),
            stalled_s=stalled_s,
            outlook="queued",
            grace_s=grace_s,
        )
    elif lineup.in_transit:
        yield replace(_stuck_in_transit(lineup.in_transit[0], found), grace_s=grace_s)
    elif (
        lineup.absent and not facts.waiting and all(r.report.nccl for r in facts.job.ranks.values())
    ):
        yield NcclMismatch(
            ranks=numbers_of(lineup.absent),
            is_cycle=True,
            waiting=found.waiting,
            evidence=found.evidence,
            stalled_s=stalled_s,
            outlook="queued",
            grace_s=grace_s,
        )
