"""Follows waits to the ranks that wait for nobody, or to a cycle."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from stallwatch_agent.wire.ledger import Thread, Wait
from stallwatch_server.diagnosis.waits import collectives
from stallwatch_server.diagnosis.waits.book import MESSAGES
from stallwatch_server.diagnosis.waits.cohorts import Cohort, Cohorts, Ranks
from stallwatch_server.diagnosis.waits.gate import Gate
from stallwatch_server.diagnosis.waits.messages import Post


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
        self.waiters = [cohort for cohort in cohorts.all if cohort.waits]
        self._post = Post(cohorts)
        self._gates: dict[object, Gate] = {}

    def _gate(self, cohort: Cohort, wait: Wait) -> Gate:
        call = cohort.book.call_of(wait)
        group = cohort.book.group_of(call)
        is_ordered = group.pairing == "order" and call.needs not in MESSAGES
        key: object = (cohort, wait)
        if is_ordered:
            kind = call.op, call.needs, call.peer, call.soft
            key = (group.key, group.exact, group.remote, wait.number, kind)
        if key not in self._gates:
            if is_ordered:
                self._gates[key] = collectives.by_order(self.cohorts, group, call, wait.number)
            elif call.needs in MESSAGES:
                self._gates[key] = self._post.gate(cohort, wait)
            else:
                self._gates[key] = collectives.by_name(self.cohorts, cohort.book, wait)
        return self._gates[key]

    def _gates_of(self, cohort: Cohort, thread: Thread) -> list[Gate]:
        return [self._gate(cohort, wait) for wait in thread.waits]

    def closed_gates(self, cohort: Cohort) -> list[Gate]:
        """What keeps its main thread waiting; nothing where all that it needs is submitted."""
        main = cohort.book.main
        gates = self._gates_of(cohort, main) if cohort.waits else []
        closed = [gate for gate in gates if not gate.is_open]
        return [] if main.any_of and len(closed) < len(gates) else closed

    def awaited(self, waiters: Iterable[Cohort]) -> Ranks:
        found: defaultdict[Cohort, dict[int, None]] = defaultdict(dict)
        for gate in {gate: None for cohort in waiters for gate in self.closed_gates(cohort)}:
            for cohort, ranks in gate.absent.items():
                found[cohort].update(dict.fromkeys(rank.number for rank in ranks))
        return {cohort: list(map(self.cohorts.rank, ranks)) for cohort, ranks in found.items()}

    def deadlock(self, proven: bool) -> Deadlock | None:
        """Unless it is to be ``proven``, doubtful waits count and other threads do not."""
        frozen = self._frozen(proven)
        stuck = [c for c in self.waiters if self._is_held(c, c.book.main, frozen, proven)]
        # Exit handlers that wait for one another's are no deadlock while one of them runs.
        if all(cohort.condition == "ended" for cohort in stuck):
            idle = {c for c in frozen if c.condition == "ended" and not c.waits}
            frozen = self._frozen(proven, idle)
            stuck = [c for c in stuck if self._is_held(c, c.book.main, frozen, proven)]
        if not stuck:
            return None
        if cycle := self._cycles(stuck):
            return Deadlock(stuck, cycle, {})
        departed = {c: ranks for c, ranks in self.awaited(stuck).items() if c in frozen}
        departed = {cohort: ranks for cohort, ranks in departed.items() if not cohort.waits}
        is_direct = {
            gate: not departed.keys().isdisjoint(gate.absent)
            for gate in {gate for cohort in stuck for gate in self.closed_gates(cohort)}
        }
        core = [c for c in stuck if any(is_direct[gate] for gate in self.closed_gates(c))]
        return Deadlock(stuck, core or stuck, departed)

    def _threads(self, cohort: Cohort, proven: bool) -> list[Thread]:
        """Those that would have to be stuck for the rank to be."""
        if cohort.condition == "gone":
            return []
        main = [cohort.book.main] if cohort.condition == "settled" or cohort.waits else []
        others = [thread for thread in cohort.book.ledger.threads if not thread.main]
        return main + others if proven or not main else main

    def _is_held(self, cohort: Cohort, thread: Thread, frozen: "_Frozen", proven: bool) -> bool:
        gates = self._gates_of(cohort, thread)
        shut = [(gate.sure or not proven) and frozen.shuts(gate) for gate in gates]
        return bool(shut) and (all(shut) if thread.any_of else any(shut))

    def _frozen(self, proven: bool, spared: Iterable[Cohort] = ()) -> "_Frozen":
        """Assume that nobody can move, then free whoever that fails to hold."""
        still = ("settled", "ended", "gone")
        candidates = {c for c in self.cohorts.all if c.condition in still}.difference(spared)
        behind: defaultdict[Gate, list[Cohort]] = defaultdict(list)
        for cohort in candidates:
            for thread in self._threads(cohort, proven):
                for gate in self._gates_of(cohort, thread):
                    behind[gate].append(cohort)
        frozen = _Frozen(candidates, behind)
        doubted = list(candidates)
        while doubted:
            cohort = doubted.pop()
            threads = self._threads(cohort, proven)
            if cohort in frozen and not all(
                self._is_held(cohort, thread, frozen, proven) for thread in threads
            ):
                doubted += [waiter for gate in frozen.free(cohort) for waiter in behind[gate]]
        return frozen

    def _cycles(self, stuck: list[Cohort]) -> list[Cohort]:
        """What is left once all that lead to no cycle, or that no cycle leads to, are taken out."""
        members = set(stuck)
        edges: dict[object, list[object]] = {c: list(self.closed_gates(c)) for c in stuck}
        for gate in {gate for cohort in stuck for gate in self.closed_gates(cohort)}:
            edges[gate] = [cohort for cohort in gate.absent if cohort in members]
            # A rank that receives from anyone does not wait for itself.
            if gate.any_of and len(edges[gate]) == 1:
                edges[gate] = []
        for _ in ("forwards", "backwards"):
            edges = _reversed(_without_sources(edges))
        return [cohort for cohort in stuck if cohort in edges]


def _without_sources(edges: dict[object, list[object]]) -> dict[object, list[object]]:
    incoming = Counter(target for targets in edges.values() for target in targets)
    sources = [node for node in edges if not incoming[node]]
    while sources:
        for target in edges.pop(sources.pop()):
            incoming[target] -= 1
            if not incoming[target]:
                sources.append(target)
    return edges


def _reversed(edges: dict[object, list[object]]) -> dict[object, list[object]]:
    turned: dict[object, list[object]] = {node: [] for node in edges}
    for node, targets in edges.items():
        for target in targets:
            turned[target].append(node)
    return turned


class _Frozen(set[Cohort]):
    """The cohorts that cannot move, with a count of them for each gate."""

    def __init__(self, cohorts: set[Cohort], gates: Iterable[Gate]) -> None:
        super().__init__(cohorts)
        self._holding: Counter[Gate] = Counter()
        self._held_by: defaultdict[Cohort, list[Gate]] = defaultdict(list)
        for gate in gates:
            for cohort in cohorts.intersection(gate.absent):
                self._holding[gate] += 1
                self._held_by[cohort].append(gate)

    def shuts(self, gate: Gate) -> bool:
        if gate.any_of:
            return not gate.unwatched and self._holding[gate] == len(gate.absent) > 0
        return self._holding[gate] > 0

    def free(self, cohort: Cohort) -> list[Gate]:
        """Returns the gates that this opens."""
        self.remove(cohort)
        opened = []
        for gate in self._held_by[cohort]:
            was_shut = self.shuts(gate)
            self._holding[gate] -= 1
            if was_shut and not self.shuts(gate):
                opened.append(gate)
        return opened
