"""Writes a dumped history as a ledger, so that it is lined up as a watched rank's is."""

from collections import Counter
from typing import Any

from stallwatch_agent.wire.dumps import Operation, Position
from stallwatch_agent.wire.ledger import Call, Group, Ledger, Line, Needs
from stallwatch_server.diagnosis.facts.ledger_index import LedgerIndex
from stallwatch_server.diagnosis.facts.log_places import path_of, site_of, unwatched_ranks
from stallwatch_server.diagnosis.facts.rank_groups import RankGroup


class LedgerWriter:
    def __init__(self) -> None:
        self._groups: list[Group] = []
        self._calls: list[Call] = []
        self._indexes: dict[tuple[str, Operation], int] = {}
        self._lines: dict[Line, int] = {}
        self._paths: list[tuple[int, ...]] = []
        self._current = 0

    def add(
        self,
        key: str,
        label: str,
        members: tuple[int, ...],
        end: int,
        history: tuple[Operation, ...],
    ) -> None:
        """Add a group whose latest collective has the number ``end``."""
        numbered = list(enumerate(history, end - len(history) + 1))
        last = {operation: place for place, operation in numbered}
        first = {operation: place for place, operation in reversed(numbered)}
        for operation, count in Counter(history).items():
            self._indexes[key, operation] = len(self._calls)
            places = {"first": first[operation], "last": last[operation]}
            self._add_call(len(self._groups), operation, "all", submitted=count, **places)
        self._groups.append(
            Group(
                key=key,
                label=label,
                pairing="order",
                members=tuple((rank, rank + 1, 1) for rank in members),
                submitted=end,
                recent=tuple(self._indexes[key, operation] for operation in history),
            )
        )

    def stand_at(self, at: Position, peer: int | None) -> None:
        self._current = self._indexes.get((at.group, at.operation), len(self._calls))
        if self._current == len(self._calls):
            group = next(i for i, each in enumerate(self._groups) if each.key == at.group)
            needs: Needs = (
                "all" if peer is None else "send" if at.operation.name == "send" else "recv"
            )
            self._add_call(group, at.operation, needs, submitted=1, peer=peer)

    def _add_call(self, group: int, operation: Operation, needs: Needs, **counts: Any) -> None:
        path = path_of(operation.stack)
        self._paths.append(tuple(self._lines.setdefault(line, len(self._lines)) for line in path))
        self._calls.append(
            Call(
                group=group,
                op=operation.name,
                needs=needs,
                site=site_of(path),
                shape=operation.shape,
                dtype=operation.dtype,
                path=len(self._paths) - 1,
                **counts,
            )
        )

    def rank_group(self, ranks: tuple[int, ...]) -> RankGroup:
        ledger = Ledger(
            groups=tuple(self._groups),
            calls=tuple(self._calls),
            lines=tuple(self._lines),
            paths=tuple(self._paths),
        )
        members = unwatched_ranks(ranks, "torch.distributed")
        return RankGroup(members, LedgerIndex(ledger), self._calls[self._current])
