"""Whether a message can have a match, from the counts of sends and receives alone.

Wildcards hide which receive took which message, so a match is ruled out only where no
assignment leaves one over.
"""

from collections import defaultdict

from stallwatch_agent.wire.ledger import OUTSIDER, Call, Group, Wait
from stallwatch_server.diagnosis.facts.cohorts import Cohort, Cohorts
from stallwatch_server.diagnosis.facts.ledger_index import completed, has_outsiders
from stallwatch_server.diagnosis.facts.wait_edges import WaitEdge


def _covers(pattern: int | None, value: int | None) -> bool:
    return pattern is None or pattern == value


class MessageMatcher:
    def __init__(self, cohorts: Cohorts) -> None:
        self._cohorts = cohorts
        self._sent: dict[str, dict[int | None, list[tuple[Cohort, Call]]]] = {}
        self._anyone: dict[str, WaitEdge] = {}

    def edge(self, cohort: Cohort, wait: Wait) -> WaitEdge:
        call = cohort.index.call_of(wait)
        group = cohort.index.group_of(call)
        find = self._send_edge if call.needs == "send" else self._receive_edge
        return find(cohort, group, call, max(wait.number, 1))

    def _from_peer(self, group: Group, call: Call, sure: bool) -> WaitEdge:
        peer = self._cohorts.of.get(call.peer) if call.peer is not None else None
        if peer is None:
            return WaitEdge(unwatched=True)
        is_exact = group.exact and peer.has_ledger and peer.index.is_exact_in(group.key)
        ranks = [self._cohorts.rank(call.peer or 0)]
        theirs = peer.index.groups.get(group.key)
        sure &= is_exact and not call.soft and not (theirs and theirs.has_queued)
        return WaitEdge({peer: ranks}, sure=sure, is_final=peer.has_ended)

    def _from_anyone(self, group: Group) -> WaitEdge:
        if group.key not in self._anyone:
            members, unwatched = self._cohorts.members(group)
            is_exact = all(cohort.index.is_exact_in(group.key) for cohort in members)
            self._anyone[group.key] = WaitEdge(members, True, unwatched, is_exact)
        return self._anyone[group.key]

    def _sends_to(self, group: Group, receiver: int) -> list[tuple[Cohort, Call]]:
        if group.key not in self._sent:
            sent = self._sent[group.key] = defaultdict(list)
            for cohort in self._cohorts.members(group)[0]:
                for call in cohort.index.calls_in(group.key):
                    if call.needs == "send":
                        sent[call.peer].append((cohort, call))
        return self._sent[group.key].get(receiver, [])

    def _receive_edge(self, cohort: Cohort, group: Group, call: Call, number: int) -> WaitEdge:
        if call.peer == OUTSIDER or (call.peer is None and has_outsiders(group)):
            return WaitEdge(unwatched=True)
        sends = self._sends_to(group, cohort.ranks[0].number)
        receives = [each for each in cohort.index.calls_in(group.key) if each.needs == "recv"]

        def left_over(source: int | None, tag: int | None) -> int:
            sender = None if source is None else self._cohorts.of.get(source)
            sent = sum(
                send.submitted * (len(by.ranks) if source is None else by is sender)
                for by, send in sends
                if _covers(tag, send.tag) or send.tag is None
            )
            taken = (r for r in receives if _covers(source, r.peer) and _covers(tag, r.tag))
            return sent - sum(map(completed, taken))

        # Earlier receives from the same call are served first.
        place = 1 if call.needs == "probe" else max(number - completed(call), 1)
        is_starved = left_over(call.peer, call.tag) < place or left_over(call.peer, None) < 1
        if call.peer is None:
            return self._from_anyone(group) if is_starved else WaitEdge()
        if is_starved:
            return self._from_peer(group, call, sure=True)
        # This rests on the counts of third ranks, which may be out of date, or on forgotten tags.
        is_taken = min(left_over(None, call.tag), left_over(None, None)) < 1
        if is_taken or any(send.tag is None for _, send in sends):
            return self._from_peer(group, call, sure=False)
        return WaitEdge()

    def _send_edge(self, cohort: Cohort, group: Group, call: Call, number: int) -> WaitEdge:
        receiver = self._cohorts.of.get(call.peer) if call.peer is not None else None
        sender = cohort.ranks[0].number
        receives = [
            each
            for each in (receiver.index.calls_in(group.key) if receiver else ())
            if each.needs == "recv" and _covers(each.peer, sender) and _covers(each.tag, call.tag)
        ]
        if sum(each.submitted for each in receives) < number:
            return self._from_peer(group, call, sure=True)
        if any(each.pending for each in receives):
            return WaitEdge()
        return self._from_peer(group, call, sure=False)
