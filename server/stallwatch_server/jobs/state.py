"""The live state of one job, rebuilt from its nodes' reports."""

import math
from collections import Counter
from collections.abc import Collection

from stallwatch_agent.wire.report import JobInfo, Report
from stallwatch_server.diagnosis.model import Job, Node, Rank
from stallwatch_server.diagnosis.policy import has_settled
from stallwatch_server.jobs.interning import Interner
from stallwatch_server.jobs.ledgers import LedgerPool

Identity = tuple[str, int, int]


def _identity(rank: Rank) -> Identity:
    return rank.node.id, rank.report.pid, rank.report.started


def _is_lone_world(rank: Rank) -> bool:
    report = rank.report
    return (
        report.world_size == 1
        and report.launched_as is not None
        and report.operations > 0
        and not report.generation
    )


def _without_the_left_behind(processes: list[Rank], silent: set[Node]) -> list[Rank]:
    """Drop the ranks of silent nodes that an elastic job has gone on without."""
    heard = [rank.report for rank in processes if rank.node not in silent]
    joined = [report for report in heard if report.framework and report.stage != "exited"]
    numbers = {report.rank for report in joined}
    sizes = {report.world_size for report in joined}
    return [
        rank
        for rank in processes
        if rank.node not in silent
        or not joined
        or (rank.number not in numbers and rank.report.world_size in sizes)
    ]


def _without_the_probe(ranks: Collection[Rank], silent: set[Node]) -> set[int]:
    """Find the ranks that were never seen to join a world which has got going all the same."""
    unjoined = [
        rank
        for rank in ranks
        if not rank.report.framework
        # On a node that has fallen silent, it may have joined since the last report.
        and (rank.node not in silent or rank.report.stage in ("finalizing", "exited"))
    ]
    if not unjoined:
        return set()
    # Where connecting is left to the first operation, that one may still be waiting for them.
    going = [rank.report for rank in ranks if rank.report.operations > 1]
    size = max((report.world_size for report in going), default=0)
    if all(report.stage == "exited" for report in going):
        unjoined = [rank for rank in unjoined if rank.report.stage == "exited"]
    return {rank.number for rank in unjoined if rank.report.world_size == size}


class _Launches:
    """Counts the launches before the present one, also those that this server has not seen.

    A sidecar goes on reporting the ranks of earlier launches, so they can be counted again.
    """

    def __init__(self) -> None:
        self.known = 0
        """From the database, or from before the job began anew."""
        self.found_ended: set[Identity] = set()
        """Processes that had exited when their node was first heard."""
        self._past: Counter[int] = Counter()
        self._seen: Counter[int] = Counter()

    def replace(self, rank: Rank) -> None:
        (self._past if _identity(rank) in self.found_ended else self._seen)[rank.number] += 1

    def count(self) -> int:
        numbers = self._past.keys() | self._seen.keys()
        counts = (max(self.known, self._past[n]) + self._seen[n] for n in numbers)
        return max(counts, default=self.known)


class JobState:
    def __init__(self, job_id: str, info: JobInfo) -> None:
        self.id = job_id
        self.info = info
        self._nodes: dict[str, Node] = {}
        self._positions: dict[str, tuple[int, int]] = {}
        self._processes: dict[str, dict[Identity, Rank]] = {}
        self.ledgers = LedgerPool()
        self._interner = Interner()
        self._heard_at = float("-inf")
        self._heard_interval = 0.0
        self._heard_since = 0.0
        self._first_seen: dict[Identity, float] = {}
        self._superseded: set[Identity] = set()
        self._launches = _Launches()
        self._is_paused = False
        self._resumed_at = -math.inf
        self._view: Job | None = None

    def carry_on_from(self, attempt: int) -> None:
        """Note the attempt that the job had got to before this server heard of it."""
        self._launches.known = max(self._launches.known, attempt - self.info.restarts)
        self._view = None

    def begins_anew(self, report: Report, now: float) -> bool:
        """Whether the job was restarted, or a later job has arrived at the same id."""
        if report.job.restarts != self.info.restarts:
            return report.job.restarts > self.info.restarts
        if report.sidecar <= self._positions.get(report.node, (-1, -1))[0] or not self._nodes:
            return False
        began_at = now - max((rank.age_s for rank in report.ranks), default=math.inf)
        return began_at > self._heard_at and all(
            node.closed or node.is_overdue(now) for node in self._nodes.values()
        )

    def apply(self, report: Report, now: float) -> bool:
        """Take in a report, or return False for one that a newer has overtaken.

        Raises ``msgspec.DecodeError``, with nothing changed, if a ledger is malformed.
        """
        if report.job.restarts < self.info.restarts:
            return False
        is_restart = self.begins_anew(report, now)
        if not is_restart and self._is_overtaken(report, now):
            return False
        pool = LedgerPool() if is_restart else self.ledgers
        ledgers = pool.hold(report.node, report.ledgers)

        self.ledgers = pool
        if is_restart:
            known = self._launches.count() + (report.job.restarts == self.info.restarts)
            self._launches = _Launches()
            self._launches.known = known
            for table in (self._nodes, self._positions, self._processes, self._first_seen):
                table.clear()
            self._superseded.clear()
        self.info = report.job
        self._positions[report.node] = report.sidecar, report.number
        if now - self._heard_at > self._heard_interval + 3:
            self._heard_since = now
        self._heard_at, self._heard_interval = now, report.interval_s

        node = Node(
            report.node,
            report.host,
            now,
            report.interval_s,
            report.last,
            report.ending,
            report.notes,
            report.may_fall_silent,
            report.evidence,
        )
        self._nodes[node.id] = node
        before, is_first = self._processes.get(node.id, {}), node.id not in self._processes
        processes = {}
        for entry in report.ranks:
            ledger = None if entry.ledger is None else ledgers[entry.ledger]
            rank = Rank(entry, node, ledger, entry.steady and ledger is not None)
            identity = node.id, entry.pid, entry.started
            earlier = before.get(identity)
            if earlier is None:
                self._first_seen[identity] = now - entry.age_s
                if is_first and entry.stage == "exited":
                    self._launches.found_ended.add(identity)
            else:
                rank.confirmed |= ledger is not None and ledger is earlier.ledger
                self._interner.intern(entry, earlier.report)
                if self._is_paused and earlier.report.stopped and not entry.stopped:
                    self._resumed_at = now
            processes[identity] = rank
        for identity in before.keys() - processes.keys():
            del self._first_seen[identity]
            self._superseded.discard(identity)
        self._processes[node.id] = processes
        self._view = None
        return True

    def has_settled(self, node: str) -> bool:
        """Whether its ledgers have stood still for long enough to prove something."""
        return all(has_settled(rank) or not rank.ledger for rank in self._processes[node].values())

    def view(self, lag_s: float = 0.0) -> Job:
        if self._view is None or self._view.lag_s != lag_s:
            self._view = self._build_view(lag_s)
            self._is_paused = self._view.is_paused
        return self._view

    def _is_overtaken(self, report: Report, now: float) -> bool:
        sidecar, number = self._positions.get(report.node, (-1, -1))
        if report.sidecar == sidecar:
            return report.number <= number
        # Sidecars are numbered by their node's wall clock, which may have been set back.
        return report.sidecar < sidecar and not self._nodes[report.node].is_overdue(now)

    def _build_view(self, lag_s: float) -> Job:
        processes = [rank for node in self._processes.values() for rank in node.values()]
        if self._superseded:
            processes = [rank for rank in processes if _identity(rank) not in self._superseded]
        notes: list[str] = []
        heard_up_to = self._heard_at - lag_s
        if silent := {node for node in self._nodes.values() if node.is_overdue(heard_up_to)}:
            processes = _without_the_left_behind(processes, silent)
        if len({rank.report.launch for rank in processes}) > 1:
            processes, notes = self._latest_launch(processes)
        ranks = {rank.number: rank for rank in processes}
        doubles: list[Rank] = []
        if len(ranks) < len(processes) or any(rank.report.generation for rank in processes):
            ranks, doubles = self._settle_claims(processes)
        if shed := _without_the_probe(ranks.values(), silent):
            ranks = {number: rank for number, rank in ranks.items() if number not in shed}
        return Job(
            id=self.id,
            info=self.info,
            attempt=self.info.restarts + self._launches.count(),
            world_size=max((rank.report.world_size for rank in ranks.values()), default=0),
            ranks=ranks,
            nodes=list(self._nodes.values()),
            heard_since=self._heard_since,
            doubles=doubles,
            notes=notes,
            unprobed=shed,
            lag_s=lag_s,
            resumed_at=self._resumed_at,
        )

    def _born(self, rank: Rank) -> float:
        return self._first_seen[_identity(rank)]

    def _supersede(self, processes: list[Rank]) -> None:
        for rank in processes:
            if rank.report.framework and _identity(rank) not in self._superseded:
                self._launches.replace(rank)
            self._superseded.add(_identity(rank))

    def _latest_launch(self, processes: list[Rank]) -> tuple[list[Rank], list[str]]:
        """Keep the ranks of the latest launch, since a command may call launchers several times."""
        # A launcher passes for a rank, or for a world of one, until ranks show up on its node.
        ranks = [rank for rank in processes if rank.report.framework]
        ranks = ranks or [rank for rank in processes if rank.report.launch]
        alive = [rank for rank in ranks if rank.report.stage != "exited"]
        latest = max(alive or ranks, key=self._born).report.launch
        others = [rank for rank in ranks if rank.report.launch != latest and rank.report.framework]
        notes: list[str] = []
        if all(rank.report.stage == "exited" for rank in others):
            self._supersede(others)
        else:
            notes.append(
                "this command runs several launchers at once and only the latest is watched: "
                "give each its own `stallwatch run`"
            )
        return [rank for rank in processes if rank.report.launch == latest], notes

    def _settle_claims(self, processes: list[Rank]) -> tuple[dict[int, Rank], list[Rank]]:
        """Tell a restart or an elastic reset from two processes that claim one rank."""
        if sum(map(_is_lone_world, processes)) > 1:
            # Each is rank 0 of its own world, and none takes the place of another.
            first, *rest = sorted(filter(_is_lone_world, processes), key=self._born)
            return {0: first}, rest
        alive = [rank for rank in processes if rank.report.stage != "exited"]
        gone = [rank for rank in processes if rank.report.stage == "exited"]
        held = {rank.number for rank in alive}
        was_reset = any(rank.report.generation for rank in alive)
        sizes = {rank.report.world_size for rank in alive}
        # One that finished its script in the present world was not dropped by a reset.
        finished = [r for r in gone if r.report.asked_status == 0 and r.report.world_size in sizes]
        replaced = [
            rank
            for rank in gone
            if rank.number in held or (was_reset and rank.report.elastic and rank not in finished)
        ]
        if replaced:
            # Whatever had exited before the newcomers began belongs to the earlier attempt too.
            newest = max(map(self._born, alive))
            replaced += [rank for rank in gone if rank.node.seen_at - rank.report.exited_s < newest]
            self._supersede(replaced)
            processes = [rank for rank in processes if _identity(rank) not in self._superseded]
        ranks: dict[int, Rank] = {}
        doubles = []
        for rank in sorted(processes, key=self._born):
            holder = ranks.get(rank.number)
            if holder is None or holder.report.stage == "exited":
                ranks[rank.number] = rank
            else:
                doubles.append(rank)
        return ranks, doubles
