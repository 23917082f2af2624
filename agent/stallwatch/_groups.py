"""Groups of ranks, and the operations submitted to them."""

from __future__ import annotations

import itertools

from stallwatch import _layout as layout
from stallwatch import _waits
from stallwatch._layout import CALL_COMPLETED, CELL_BITS, RING_LENGTH
from stallwatch._record import RecordFull, record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Sequence

    from stallwatch._sites import Site
    from stallwatch._world import World

    Signature = tuple[str | None, str | None]

_MESSAGES = ("send", "recv", "probe")
_groups_made = itertools.count(1)
_calls_made = itertools.count(1)

collectives: list[tuple[int, int]] = []
"""The cells of the group and the call, for every collective that involves another rank."""


def as_runs(ranks: Sequence[int]) -> list[list[int]]:
    """The arguments of the ``range`` calls that give ``ranks``."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] - runs[-1][0] == runs[-1][2]:
            step = rank - runs[-1][0]
            runs[-1][1:] = rank + step, step
        elif runs and runs[-1][1] == rank:
            runs[-1][1] += runs[-1][2]
        else:
            runs.append([rank, rank + 1, 1])
    return runs


def describe(tensor: object) -> Signature:
    """The shape and element type of an array of any library. It reads no value."""
    try:
        shape = "x".join(str(size) for size in tensor.shape) or "scalar"  # type: ignore[attr-defined]
        return shape, str(tensor.dtype).rpartition(".")[2]  # type: ignore[attr-defined]
    except Exception:
        return None, None


class Call:
    """One operation, made from one site with the same peer and tag."""

    __slots__ = ("cell", "completions", "group", "ordered", "submissions")

    def __init__(self, group: Group, cell: int, ordered: bool) -> None:
        self.group = group
        self.cell = cell
        self.ordered = ordered
        # Taking the next of a count is atomic, which adding to a word is not.
        self.submissions = itertools.count(1)
        self.completions = itertools.count(1)

    def submit(self) -> int:
        """Count it, and return the target that ``_waits.begin`` takes."""
        if not _waits.current.slot:
            _waits.own_slot()
        words = record.words
        cell = self.cell
        if not self.ordered:
            words[cell] = number = next(self.submissions)
            return number << CELL_BITS | cell
        group = self.group
        number = next(group.sequence)
        words[group.ring + number % RING_LENGTH] = cell
        words[cell] = next(self.submissions)
        return number << CELL_BITS | cell

    def complete(self) -> None:
        """Only for a call that was defined as not blocking."""
        record.words[self.cell + CALL_COMPLETED] = next(self.completions)

    def redescribe(self, signature: Signature) -> None:
        """Replace the signature of the first submission with that of one that went wrong."""
        record.define("signature", call=self.cell, shape=signature[0], dtype=signature[1])


class Group:
    """``key`` must be the same on every member, and ``members`` are global ranks."""

    def __init__(
        self, world: World, key: str, label: str, pairing: str, members: Sequence[int]
    ) -> None:
        if next(_groups_made) > layout.MAX_GROUPS:
            raise RecordFull(f"the job has made more than {layout.MAX_GROUPS} groups")
        self.key = key
        self.members = members
        self.sequence = itertools.count(1)
        self.latest = 0
        self._by_order = pairing == "order"
        self._calls: dict[tuple[object, ...], Call] = {}
        self.cell = record.allocate(layout.GROUP_RING + RING_LENGTH)
        self.ring = self.cell + layout.GROUP_RING
        record.define(
            "group",
            cell=self.cell,
            world=world.number,
            key=f"{world.framework}:{key}",
            label=label,
            pairing=pairing,
            members=as_runs(members),
        )

    def turn_to(self, cell: int) -> None:
        """Remember the order of calls in a group that pairs by name."""
        number = next(self.sequence)
        record.words[self.ring + number % RING_LENGTH] = self.latest = cell
        record.words[self.cell + layout.GROUP_TURNS] = number

    def doubt(self) -> None:
        """Its counts may be wrong from now on, so they prove nothing."""
        record.words[self.cell + layout.GROUP_DOUBTED] = 1

    def call(
        self,
        site: Site,
        op: str,
        needs: str,
        peer: int | None = None,
        tag: int | None = None,
        blocking: bool = False,
        soft: bool = False,
        signature: Callable[[], Signature] | None = None,
        computes: bool = False,
    ) -> Call:
        """``needs``, ``peer`` (a global rank) and ``soft`` are explained in ``wire.ledger``.

        A ``blocking`` call is complete whenever no thread waits in it. ``signature`` is asked
        once, when the call is first seen.
        """
        if tag is not None:
            tag %= layout.TAG_FOLD
        key = (site, op, needs, peer, tag, soft, computes)
        call = self._calls.get(key)
        if call is None:
            if next(_calls_made) > layout.MAX_CALLS:
                raise RecordFull(f"the job has more than {layout.MAX_CALLS} distinct calls")
            ordered = self._by_order and needs not in _MESSAGES and needs != "leave"
            call = Call(self, record.allocate(layout.CALL_WORDS), ordered)
            shape, dtype = signature() if signature else (None, None)
            record.define(
                "call",
                cell=call.cell,
                group=self.cell,
                site=site.number,
                op=op,
                needs=needs,
                peer=peer,
                tag=tag,
                ordered=ordered,
                blocking=blocking,
                soft=soft,
                computes=computes,
                shape=shape,
                dtype=dtype,
            )
            if needs not in (*_MESSAGES, "leave", "join") and len(self.members) > 1:
                collectives.append((self.cell, call.cell))
            call = self._calls.setdefault(key, call)
        return call
