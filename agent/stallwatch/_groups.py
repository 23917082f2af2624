"""Counts the operations that are submitted to groups of ranks."""

from __future__ import annotations

import itertools
import zlib

from stallwatch import _layout as layout
from stallwatch import _recycling, _waits
from stallwatch._layout import CALL_COMPLETED, CALL_INHERITED, CELL_BITS, CELL_MASK, RING_LENGTH
from stallwatch._paths import NOWHERE, Path
from stallwatch._record import RecordFull, record
from stallwatch._types import TYPE_CHECKING, Any, Callable, Sequence
from stallwatch._world import World

if TYPE_CHECKING:
    Signature = tuple[str | None, str | None]
    Kind = tuple[str, str, int | None, int | None]
    """A call without its path: the operation, what it needs, its peer and its tag."""

_MOST_EARLIER = 2048
_numbers = itertools.count()

in_record: dict[Group, None] = {}
"""Those that the record holds, oldest first."""
changes = 0
"""Grows whenever a collective enters or leaves the record."""


def as_runs(ranks: Sequence[int]) -> list[list[int]]:
    """Return the arguments of the ``range`` calls that give ``ranks``."""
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


def checksum(ranks: Sequence[int]) -> str:
    """Return a short text for a set of ranks, for keys on which a group's members agree."""
    return f"{zlib.crc32(str(as_runs(ranks)).encode()):08x}"


def describe(tensor: object) -> Signature:
    """Return the shape and element type of an array of any library, without reading a value."""
    try:
        shape = "x".join(str(size) for size in tensor.shape) or "scalar"  # type: ignore[attr-defined]
        return shape, str(tensor.dtype).rpartition(".")[2]  # type: ignore[attr-defined]
    except Exception:
        return None, None


def _is_collective(needs: str) -> bool:
    return needs not in (*layout.MESSAGES, "leave", "join")


class Call:
    """One operation, made on one path with the same peer and tag.

    Hold it for as long as its cell may be written or waited on: that keeps it from being recycled.
    """

    __slots__ = (
        *("__weakref__", "cell", "completions", "fields", "group", "ordered", "path", "shapes"),
        "submissions",
    )

    def __init__(self, group: Group, path: Path, fields: dict[str, Any]) -> None:
        self.group = group
        self.path = path
        self.fields = fields
        self.ordered: bool = fields["ordered"]
        self.shapes: tuple[object, int] = (None, 0)
        """For a hook that follows them: the latest, and how often it has changed."""
        # Taking the next of a count is atomic, which adding to a word is not.
        self.submissions = itertools.count(1)
        self.completions = itertools.count(1)
        self.cell = record.allocate(layout.CALL_WORDS)
        self._define()

    def _define(self) -> None:
        given = {k: v for k, v in self.fields.items() if v is not None and v is not False}
        record.define("call", self.cell, given)

    def submit(self) -> int:
        """Count it, and return the target that ``_waits.begin`` takes."""
        if not _waits.current.slot:
            _waits.own_slot()
        words = record.words
        cell = self.cell
        if not self.ordered:
            words[cell] = number = next(self.submissions)
            return number << CELL_BITS | cell
        number = self.group.enter_in_ring(cell)
        words[cell] = next(self.submissions)
        return number << CELL_BITS | cell

    def complete(self) -> None:
        """Count a completion. Only for a call that was defined as not blocking."""
        record.words[self.cell + CALL_COMPLETED] = next(self.completions)

    def redescribe(self, signature: Signature) -> None:
        """Replace the signature of the first submission with that of one that went wrong."""
        self.fields["shape"], self.fields["dtype"] = signature
        self._define()


class Group:
    """A group of ranks. ``key`` is the same on every member, and ``members`` are global ranks.

    The ``remote`` ones are the other side of an intercommunicator.
    """

    def __init__(
        self,
        world: World,
        key: str,
        label: str,
        pairing: str,
        members: Sequence[int],
        remote: Sequence[int] = (),
        timeout_s: float | None = None,
        on_device: bool = False,
    ) -> None:
        self.number = next(_numbers)
        self.key = key
        self.members = members
        self.sequence = itertools.count(1)
        self.calls: dict[tuple[object, ...], Call] = {}
        self.collective_cells: list[int] = []
        self.earlier: dict[Kind, int] = {}
        """The counts of its recycled calls."""
        self.earlier_collectives = 0
        self.cell = self.ring = self.latest = 0
        self._counted_before = 0
        self._is_inexact = False
        self._fields: dict[str, Any] = {
            "number": self.number,
            "world": world.number,
            "name": f"{world.framework}:{key}",
            "label": label,
            "pairing": pairing,
            "members": as_runs(members),
            "remote": as_runs(remote),
            "timeout_s": timeout_s,
            "on_device": on_device,
        }
        with record.lock:
            _recycling.make_room()
            self._enter_record()

    def _enter_record(self) -> None:
        if len(in_record) >= layout.MAX_GROUPS:
            raise RecordFull(f"more than {layout.MAX_GROUPS} groups have operations under way")
        self.cell = record.allocate(layout.GROUP_WORDS)
        self.ring = self.cell + layout.GROUP_RING
        record.words[self.cell + layout.GROUP_INEXACT] = self._is_inexact
        self._define()
        in_record[self] = None

    def _define(self) -> None:
        earlier = [(*kind, count) for kind, count in self.earlier.items()]
        record.define("group", self.cell, {**self._fields, "earlier": earlier})

    def enter_in_ring(self, cell: int) -> int:
        words, number = record.words, next(self.sequence)
        steps = words[layout.EXPLICIT_STEPS] or words[layout.OPTIMIZER_STEPS]
        words[self.ring + number % RING_LENGTH] = steps << CELL_BITS | cell
        if not words[cell + layout.CALL_FIRST]:
            words[cell + layout.CALL_FIRST_STEP] = steps
            words[cell + layout.CALL_FIRST] = number
        words[cell + layout.CALL_LAST] = number
        return number

    def append_to_history(self, cell: int) -> None:
        """Remember the order of calls in a group that pairs by name."""
        self.latest, number = cell, self.enter_in_ring(cell)
        record.words[cell + layout.CALL_TURNS] += 1
        record.words[self.cell + layout.GROUP_HISTORY_LENGTH] = number

    def set_timeout(self, timeout_s: float | None) -> None:
        with record.lock:
            if timeout_s not in (None, self._fields["timeout_s"]):
                self._fields["timeout_s"] = timeout_s
                if self.cell:
                    self._define()

    def mark_inexact(self) -> None:
        """Record that its counts may be wrong from now on, so that they prove nothing."""
        with record.lock:
            self._is_inexact = True
            if self.cell:
                record.words[self.cell + layout.GROUP_INEXACT] = 1

    def call(
        self,
        path: Path,
        op: str,
        needs: str,
        peer: int | None = None,
        tag: int | None = None,
        blocking: bool = False,
        soft: bool = False,
        signature: Callable[[], Signature] | None = None,
        computes: bool = False,
    ) -> Call:
        """Find or define a call. ``wire.ledger`` explains ``needs``, ``peer`` and ``soft``.

        A ``blocking`` call is complete whenever no thread waits in it. ``signature`` is asked
        once, when the call is first seen.
        """
        global changes
        if tag is not None:
            tag %= layout.TAG_FOLD
        key = (path.number, op, needs, peer, tag, soft, computes)
        call = self.calls.get(key)
        if call is not None:
            return call
        shape, dtype = signature() if signature else (None, None)
        with record.lock:
            _recycling.make_room()
            if _recycling.is_crowded("call"):
                # Nearly all calls are under way, so this one is counted without its details.
                self.mark_inexact()
                path, peer, tag, soft, shape, dtype = NOWHERE, None, None, True, None, None
                key = (path.number, op, needs, peer, tag, soft, computes)
            if not self.cell:
                self._enter_record()
            call = self.calls.get(key)
            if call is None:
                by_order = self._fields["pairing"] == "order"
                fields = {"group": self.cell, "frame": path.number, "op": op, "needs": needs}
                fields["site"] = path.site.number if path.site else -1
                fields.update(peer=peer, tag=tag, shape=shape, dtype=dtype, blocking=blocking)
                fields.update(ordered=by_order and _is_collective(needs))
                fields.update(soft=soft, computes=computes)
                call = self.calls[key] = Call(self, path, fields)
                if _is_collective(needs) and len(self.members) > 1:
                    self.collective_cells.append(call.cell)
                    changes += 1
            return call

    def activity(self) -> float:
        """Count the operations since this was last asked. The present world's is infinite."""
        counts = [record.words[call.cell] for call in self.calls.values()]
        before, self._counted_before = self._counted_before, sum(counts, sum(self.earlier.values()))
        is_present = self._fields["world"] in record.facts.get("worlds", ())  # type: ignore[operator]
        is_world = is_present and self._fields["label"] == "world"
        return float("inf") if is_world else self._counted_before - before

    def recycle(self, keys: list[tuple[object, ...]]) -> None:
        """Free those of these calls that are not in use, and keep their counts in ``earlier``."""
        global changes
        words = record.words
        freed: set[int] = set()
        by_path: dict[tuple[object, ...], int] = {}
        for key in keys:
            cell, fields = self.calls[key].cell, self.calls[key].fields
            if _recycling.drop_if_unused(self.calls, key):
                self._remember(fields, words[cell])
                words[layout.RECYCLED_OPERATIONS] += words[cell]
                count = words[cell] + words[cell + CALL_INHERITED]
                by_path[key[:4]] = by_path.get(key[:4], 0) + count
                record.release("call", cell, layout.CALL_WORDS)
                freed.add(cell)
        for key, call in list(self.calls.items()):
            words[call.cell + CALL_INHERITED] += by_path.pop(key[:4], 0)
        for entry in range(self.ring, self.ring + RING_LENGTH):
            if words[entry] & CELL_MASK in freed:
                words[entry] = 0
        self.latest = 0 if self.latest in freed else self.latest
        self.collective_cells = [cell for cell in self.collective_cells if cell not in freed]
        changes += 1
        self._shorten_earlier()
        self._define()

    def _remember(self, fields: dict[str, Any], count: int) -> None:
        kind = fields["op"], fields["needs"], fields["peer"], fields["tag"]
        if _is_collective(fields["needs"]):
            kind = "collective", "none", None, None
            self.earlier_collectives += count
        self.earlier[kind] = self.earlier.get(kind, 0) + count

    def _shorten_earlier(self) -> None:
        """Bound ``earlier``: messages lose their tags, and then their peers, which ends proofs."""
        for keeps_peers in (True, False):
            if len(self.earlier) <= _MOST_EARLIER:
                return
            merged: dict[Kind, int] = {}
            for (op, needs, peer, _), count in self.earlier.items():
                kind = op, needs, peer if keeps_peers else None, None
                merged[kind] = merged.get(kind, 0) + count
            self.earlier = merged
            if not keeps_peers:
                self.mark_inexact()

    def leave_record(self) -> None:
        """Free its cells, unless a call is in use. It returns with its counts at its next call."""
        self.recycle(list(self.calls))
        if not self.calls:
            record.release("group", self.cell, layout.GROUP_WORDS)
            record.words[layout.GROUPS_DROPPED] = 1
            self.cell = self.ring = 0
            del in_record[self]


def _recycle_calls() -> None:
    """Free the rarer half of all calls, those in a group's recent history last."""
    words = record.words
    ranked = []
    for group in in_record:
        history = {entry & CELL_MASK for entry in words[group.ring : group.ring + RING_LENGTH]}
        for key, cell in [(key, call.cell) for key, call in group.calls.items()]:
            count = words[cell] + words[cell + CALL_INHERITED]
            ranked.append(((cell in history, count), group, key))
    ranked.sort(key=lambda entry: entry[0])
    chosen: dict[Group, list[tuple[object, ...]]] = {}
    for _, group, key in ranked[: len(ranked) // 2]:
        chosen.setdefault(group, []).append(key)
    for group, keys in chosen.items():
        group.recycle(keys)


def _recycle() -> None:
    if _recycling.is_crowded("group"):
        for group in sorted(in_record, key=Group.activity)[: len(in_record) // 2]:
            group.leave_record()
    if _recycling.is_crowded("call") or _recycling.is_crowded("frame"):
        _recycle_calls()


_recycling.sweeps.append(_recycle)
