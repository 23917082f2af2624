"""Follows one world, and those that take its place: restarts, and the stages that come next."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from stallwatch_server.diagnosis.model import Identity, Job, Node, Rank
from stallwatch_server.jobs.worlds import believes_it_is_alone, born_at


def _is_lone_world(rank: Rank) -> bool:
    return believes_it_is_alone(rank) and rank.report.operations > 0 and not rank.report.generation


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


class Track:
    """Counts the launches before the present one, also those that this server has not seen.

    A sidecar goes on reporting the ranks of earlier launches, so they can be counted again.
    """

    def __init__(self, found_ended: set[Identity], known: int = 0) -> None:
        self.known = known
        """From the database, or from before the job began anew."""
        self.superseded: set[Identity] = set()
        self.members: set[Identity] = set()
        self._found_ended = found_ended
        self._past: Counter[int] = Counter()
        self._seen: Counter[int] = Counter()

    def launches(self) -> int:
        numbers = self._past.keys() | self._seen.keys()
        counts = (max(self.known, self._past[n]) + self._seen[n] for n in numbers)
        return max(counts, default=self.known)

    def supersede(self, processes: list[Rank]) -> None:
        for rank in processes:
            is_rank = rank.report.framework or rank.report.steps
            if is_rank and rank.identity not in self.superseded:
                (self._past if rank.identity in self._found_ended else self._seen)[rank.number] += 1
            self.superseded.add(rank.identity)

    def view(self, job: Job, processes: list[Rank], silent: set[Node]) -> Job:
        """Fill the job in with one world's processes."""
        ranks = {rank.number: rank for rank in processes}
        doubles: list[Rank] = []
        if len(ranks) < len(processes) or any(rank.report.generation for rank in processes):
            ranks, doubles = self._settle_claims(processes)
        if shed := _without_the_probe(ranks.values(), silent):
            ranks = {number: rank for number, rank in ranks.items() if number not in shed}
        return replace(
            job,
            attempt=job.info.restarts + self.launches(),
            world_size=max((rank.report.world_size for rank in ranks.values()), default=0),
            ranks=ranks,
            doubles=doubles,
            unprobed=shed,
        )

    def _settle_claims(self, processes: list[Rank]) -> tuple[dict[int, Rank], list[Rank]]:
        """Tell a restart or an elastic reset from two processes that claim one rank."""
        if sum(map(_is_lone_world, processes)) > 1:
            # Each is rank 0 of its own world, and none takes the place of another.
            first, *rest = sorted(filter(_is_lone_world, processes), key=born_at)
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
            newest = max(map(born_at, alive))
            replaced += [rank for rank in gone if rank.node.seen_at - rank.report.exited_s < newest]
            self.supersede(replaced)
            processes = [rank for rank in processes if rank.identity not in self.superseded]
        ranks: dict[int, Rank] = {}
        doubles = []
        for rank in sorted(processes, key=born_at):
            holder = ranks.get(rank.number)
            if holder is None or holder.report.stage == "exited":
                ranks[rank.number] = rank
            else:
                doubles.append(rank)
        return ranks, doubles
