"""Follows waits to the ranks that wait for nobody, or to a cycle."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from stallwatch_agent.wire.ledger import Thread, Wait
from stallwatch_server.diagnosis.facts import wait_edges
from stallwatch_server.diagnosis.facts.cohorts import Cohort, Cohorts, Ranks
from stallwatch_server.diagnosis.facts.ledger_index import MESSAGES, Pairing
from stallwatch_server.diagnosis.facts.messages import MessageMatcher
from stallwatch_server.diagnosis.facts.wait_edges import WaitEdge


@dataclass(frozen=True)
class Deadlock:
    stuck: list[Cohort]
    """All whose main thread can never go on."""
    core: list[Cohort]
    """Of those, the ones in a cycle, or that wait for the departed themselves."""
    departed: Ranks
    """The awaited ranks that have ended."""


class WaitGraph:
    def __init__(self, cohorts: Cohorts) -> None:
        self.cohorts = cohorts
        self._messages = MessageMatcher(cohorts)
        self._edges: dict[object, WaitEdge] = {}
        self._inferred: set[Cohort] = set()
        self._infer_waits()
        self.waiters = [cohort for cohort in cohorts.all if cohort.waits]

    def _infer_waits(self) -> None:
        """Find by the counts what holds each device up, and put that first among its waits."""
        found = {}
        for cohort in self.cohorts.all:
            index = cohort.index
            if cohort.ranks[0].report.device and (index.main.waits or index.ledger.unconfirmed):
                waits = [*self._held_by_counts(cohort), *index.main.waits]
                edges = {wait: self._by_counts(cohort, wait) for wait in waits}
                found[cohort] = sorted(edges, key=lambda w: not (edges[w].absent and edges[w].sure))
        for cohort, waits in found.items():
            if tuple(waits) != cohort.index.main.waits:
                self._inferred.update([] if cohort.index.main.waits else [cohort])
                cohort.wait_for(waits)
        self._edges.clear()

    def _held_by_counts(self, cohort: Cohort) -> list[Wait]:
        index = cohort.index
        for wait in index.ledger.unconfirmed:
            edge, call = self._by_counts(cohort, wait), index.call_of(wait)
            # A send may have been buffered.
            if edge.absent and (cohort.host_waits or (edge.sure and call.needs != "send")):
                return [wait]
        return []

    def _edge(self, cohort: Cohort, wait: Wait) -> WaitEdge:
        """What a wait needs. One on a device proves nothing while its host may submit more."""
        edge, call = self._by_counts(cohort, wait), cohort.index.call_of(wait)
        if not edge.sure or not cohort.index.group_of(call).on_device:
            return edge
        if cohort in self._inferred:
            is_held = cohort.host_waits and call.needs != "send"
        else:
            is_held = cohort.host_waits or edge.is_final
        return edge if is_held else self._edges.setdefault(edge, replace(edge, sure=False))

    def _by_counts(self, cohort: Cohort, wait: Wait) -> WaitEdge:
        index = cohort.index
        call = index.call_of(wait)
        group = index.group_of(call)
        is_ordered = group.pairing == "order" and call.needs not in MESSAGES
        key: object = (cohort, wait)
        if is_ordered:
            own = index.pairing_at(group.key, wait.number) if group.on_device else None
            own = own or Pairing(call.op, call.peer, 0)
            key = (group.key, group.exact, group.remote, wait.number, own, call.needs, call.soft)
        if key not in self._edges:
            if is_ordered:
                assert own
                self._edges[key] = wait_edges.by_order(self.cohorts, group, call, wait.number, own)
            elif call.needs in MESSAGES:
                self._edges[key] = self._messages.edge(cohort, wait)
            else:
                self._edges[key] = wait_edges.by_name(self.cohorts, index, wait)
        return self._edges[key]

    def _edges_of(self, cohort: Cohort, thread: Thread) -> list[WaitEdge]:
        return [self._edge(cohort, wait) for wait in thread.waits]

    def blocked_edges(self, cohort: Cohort) -> list[WaitEdge]:
        """What keeps its main thread waiting; nothing where all that it needs is submitted."""
        main = cohort.index.main
        edges = self._edges_of(cohort, main) if cohort.waits else []
        closed = [edge for edge in edges if not edge.is_satisfied]
        return [] if main.any_of and len(closed) < len(edges) else closed

    def reached_from(self, cohort: Cohort, waits: Iterable[Wait]) -> Ranks:
        """List all that these waits lead to, through ranks that wait or did so when they ended."""
        found: Ranks = {}
        todo = [self._by_counts(cohort, wait) for wait in waits]
        while todo:
            for other, ranks in todo.pop().absent.items():
                todo += [] if other in found else self._edges_of(other, other.index.main)
                found[other] = list(dict.fromkeys([*found.get(other, ()), *ranks]))
        return found

    def awaited(self, waiters: Iterable[Cohort]) -> Ranks:
        found: defaultdict[Cohort, dict[int, None]] = defaultdict(dict)
        for edge in {edge: None for cohort in waiters for edge in self.blocked_edges(cohort)}:
            for cohort, ranks in edge.absent.items():
                found[cohort].update(dict.fromkeys(rank.number for rank in ranks))
        return {cohort: list(map(self.cohorts.rank, ranks)) for cohort, ranks in found.items()}

    def deadlock(self, proven: bool) -> Deadlock | None:
        """Unless it is to be ``proven``, doubtful waits count and other threads do not."""
        frozen = self._frozen(proven)
        stuck = [c for c in self.waiters if self._is_held(c, c.index.main, frozen, proven)]
        # Exit handlers that wait for one another's are no deadlock while one of them runs.
        if all(cohort.condition == "ended" for cohort in stuck):
            idle = {c for c in frozen if c.condition == "ended" and not c.waits}
            frozen = self._frozen(proven, idle)
            stuck = [c for c in stuck if self._is_held(c, c.index.main, frozen, proven)]
        if not stuck:
            return None
        if cycle := self._cycles(stuck):
            return Deadlock(stuck, cycle, {})
        departed = {c: ranks for c, ranks in self.awaited(stuck).items() if c in frozen}
        departed = {cohort: ranks for cohort, ranks in departed.items() if not cohort.waits}
        is_direct = {
            edge: not departed.keys().isdisjoint(edge.absent)
            for edge in {edge for cohort in stuck for edge in self.blocked_edges(cohort)}
        }
        core = [c for c in stuck if any(is_direct[edge] for edge in self.blocked_edges(c))]
        return Deadlock(stuck, core or stuck, departed)

    def _threads(self, cohort: Cohort, proven: bool) -> list[Thread]:
        """Those that would have to be stuck for the rank to be."""
        if cohort.condition == "gone":
            return []
        main = [cohort.index.main] if cohort.condition == "settled" or cohort.waits else []
        others = cohort.index.other_threads
        return main + others if proven or not main else main

    def _is_held(self, cohort: Cohort, thread: Thread, frozen: "_Frozen", proven: bool) -> bool:
        edges = self._edges_of(cohort, thread)
        shut = [(edge.sure or not proven) and frozen.shuts(edge) for edge in edges]
        return bool(shut) and (all(shut) if thread.any_of else any(shut))

    def _frozen(self, proven: bool, spared: Iterable[Cohort] = ()) -> "_Frozen":
        """Assume that nobody can move, then free whoever that fails to hold."""
        still = ("settled", "ended", "gone")
        candidates = {c for c in self.cohorts.all if c.condition in still}.difference(spared)
        behind: defaultdict[WaitEdge, list[Cohort]] = defaultdict(list)
        for cohort in candidates:
            for thread in self._threads(cohort, proven):
                for edge in self._edges_of(cohort, thread):
                    behind[edge].append(cohort)
        frozen = _Frozen(candidates, behind)
        doubted = list(candidates)
        while doubted:
            cohort = doubted.pop()
            threads = self._threads(cohort, proven)
            if cohort in frozen and not all(
                self._is_held(cohort, thread, frozen, proven) for thread in threads
            ):
                doubted += [waiter for edge in frozen.free(cohort) for waiter in behind[edge]]
        return frozen

    def _cycles(self, stuck: list[Cohort]) -> list[Cohort]:
        """What is left once all that lead to no cycle, or that no cycle leads to, are taken out."""
        members = set(stuck)
        arcs: dict[object, list[object]] = {c: list(self.blocked_edges(c)) for c in stuck}
        for edge in {edge for cohort in stuck for edge in self.blocked_edges(cohort)}:
            arcs[edge] = [cohort for cohort in edge.absent if cohort in members]
            # A rank that receives from anyone does not wait for itself.
            if edge.any_of and len(arcs[edge]) == 1:
                arcs[edge] = []
        for _ in ("forwards", "backwards"):
            arcs = _reversed(_without_sources(arcs))
        return [cohort for cohort in stuck if cohort in arcs]


def _without_sources(arcs: dict[object, list[object]]) -> dict[object, list[object]]:
    incoming = Counter(target for targets in arcs.values() for target in targets)
    sources = [node for node in arcs if not incoming[node]]
    while sources:
        for target in arcs.pop(sources.pop()):
            incoming[target] -= 1
            if not incoming[target]:
                sources.append(target)
    return arcs


def _reversed(arcs: dict[object, list[object]]) -> dict[object, list[object]]:
    turned: dict[object, list[object]] = {node: [] for node in arcs}
    for node, targets in arcs.items():
        for target in targets:
            turned[target].append(node)
    return turned


class _Frozen(set[Cohort]):
    """The cohorts that cannot move, with a count of them for each edge."""

    def __init__(self, cohorts: set[Cohort], edges: Iterable[WaitEdge]) -> None:
        super().__init__(cohorts)
        self._holding: Counter[WaitEdge] = Counter()
        self._held_by: defaultdict[Cohort, list[WaitEdge]] = defaultdict(list)
        for edge in edges:
            for cohort in cohorts.intersection(edge.absent):
                self._holding[edge] += 1
                self._held_by[cohort].append(edge)

    def shuts(self, edge: WaitEdge) -> bool:
        if edge.any_of:
            return not edge.unwatched and self._holding[edge] == len(edge.absent) > 0
        return self._holding[edge] > 0

    def free(self, cohort: Cohort) -> list[WaitEdge]:
        """Returns the edges that this frees."""
        self.remove(cohort)
        opened = []
        for edge in self._held_by[cohort]:
            was_shut = self.shuts(edge)
            self._holding[edge] -= 1
            if was_shut and not self.shuts(edge):
                opened.append(edge)
        return opened
