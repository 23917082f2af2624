"""From a record's counters to the ledger that a report carries."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from stallwatch import _layout as layout
from stallwatch._layout import CELL_BITS, WORD
from stallwatch_agent.records.entries import CallEntry, GroupEntry
from stallwatch_agent.records.reader import RecordReader
from stallwatch_agent.wire.base import clip
from stallwatch_agent.wire.ledger import Call, Group, Ledger, Tensors, Thread, Wait

_RECENT_SINGLE_NAMES = 64
_CELL_MASK = (1 << CELL_BITS) - 1


class _Name(NamedTuple):
    text: str
    call: int
    submitted: int
    pending: bool
    stamp: int


def read_ledger(record: RecordReader, has_thread: Callable[[int], bool]) -> Ledger:
    return _LedgerBuilder(record).build(has_thread)


class _LedgerBuilder:
    def __init__(self, record: RecordReader) -> None:
        self.record = record
        # Sorted by meaning rather than by age, so that ranks which did the same are equal.
        self.groups = sorted(
            (group for group in record.groups.values() if group.world in record.facts.worlds),
            key=lambda group: group.key,
        )[: layout.MAX_GROUPS]
        self.group_index = {group.cell: index for index, group in enumerate(self.groups)}
        # A thread may be held up in handing over a call's very first operation.
        awaited = {record.word(slot + layout.SLOT_TARGET) for slot in record.slots()}
        self.calls = [
            call
            for call in record.calls.values()
            if call.group in self.group_index and (record.count(call.cell) or call.cell in awaited)
        ][: layout.MAX_CALLS]
        self.call_index = {call.cell: index for index, call in enumerate(self.calls)}
        self.submitted: Counter[int] = Counter()
        for call in self.calls:
            if call.ordered:
                self.submitted[call.group] += record.count(call.cell)
        self.names = self._read_names()

    def build(self, has_thread: Callable[[int], bool]) -> Ledger:
        threads = [
            self._thread(slot)
            for slot in self.record.slots()
            if slot == layout.SLOTS or has_thread(self.record.count(slot + layout.SLOT_THREAD))
        ]
        waited_in = Counter(wait.call for thread in threads for wait in thread.waits)
        return Ledger(
            groups=tuple(map(self._group, self.groups)),
            calls=tuple(self._call(call, waited_in[i]) for i, call in enumerate(self.calls)),
            tensors=self._tensors(),
            threads=tuple(threads),
        )

    def _group(self, group: GroupEntry) -> Group:
        submitted = self.submitted[group.cell]
        ring = group.cell + layout.GROUP_RING
        latest = submitted or self.record.count(group.cell + layout.GROUP_TURNS)
        recent: list[int] = []
        # The oldest entry may already belong to an operation that is not counted yet.
        for number in range(latest, max(latest - layout.RING_LENGTH + 1, 0), -1):
            index = self.call_index.get(self.record.word(ring + number % layout.RING_LENGTH))
            if index is None:
                break
            recent.append(index)
        return Group(
            key=clip(group.key),
            label=clip(group.label),
            pairing=group.pairing,
            members=group.members[:65536],
            exact=not self.record.word(group.cell + layout.GROUP_DOUBTED),
            submitted=submitted,
            recent=tuple(reversed(recent)),
        )

    def _call(self, call: CallEntry, waiting_threads: int) -> Call:
        submitted = self.record.count(call.cell)
        completed = self.record.count(call.cell + layout.CALL_COMPLETED)
        return Call(
            group=self.group_index[call.group],
            op=clip(call.op),
            needs=call.needs,
            site=self.record.sites[call.site],
            submitted=submitted,
            pending=waiting_threads if call.blocking else max(submitted - completed, 0),
            peer=call.peer,
            tag=call.tag,
            shape=call.shape and clip(call.shape),
            dtype=call.dtype and clip(call.dtype),
            blocking=call.blocking,
            soft=call.soft,
            computes=call.computes,
        )

    def _read_names(self) -> dict[int, _Name]:
        used = min(self.record.count(layout.NAMES_USED), layout.NAME_COUNT)
        table = self.record.read(layout.NAMES, used * layout.NAME_WORDS)
        words = memoryview(table).cast("q")
        names = {}
        for start in range(0, len(words), layout.NAME_WORDS):
            call = self.call_index.get(words[start + layout.NAME_CALL])
            submitted = words[start + layout.NAME_SUBMITTED]
            if call is not None and submitted > 0:
                text = table[(start + layout.NAME_TEXT) * WORD : (start + layout.NAME_WORDS) * WORD]
                names[layout.NAMES + start] = _Name(
                    text.rstrip(b"\0").decode("utf-8", "replace"),
                    call,
                    submitted,
                    submitted > words[start + layout.NAME_COMPLETED],
                    words[start + layout.NAME_STAMP],
                )
        return names

    def _tensors(self) -> tuple[Tensors, ...]:
        # What was used once and completed long ago, all ranks have submitted.
        latest = max((name.stamp for name in self.names.values()), default=0)
        alike: defaultdict[tuple[int, int, bool], list[str]] = defaultdict(list)
        for name in self.names.values():
            if name.pending or name.submitted > 1 or name.stamp > latest - _RECENT_SINGLE_NAMES:
                alike[name.call, name.submitted, name.pending].append(name.text)
        return tuple(
            Tensors(call=call, names=tuple(sorted(names)), submitted=submitted, pending=pending)
            for (call, submitted, pending), names in sorted(alike.items())
        )

    def _thread(self, slot: int) -> Thread:
        first = self.record.word(slot + layout.SLOT_TARGET)
        more = self.record.word(slot + layout.SLOT_MORE) if first else 0
        offsets = range(min(abs(more), layout.MORE_TARGETS))
        targets = [first, *(self.record.word(slot + layout.SLOT_TARGETS + i) for i in offsets)]
        waits = [wait for wait in map(self._wait, targets) if wait is not None]
        if more < 0 and len(waits) < len(targets):
            waits = []  # One that is not understood may be the one that ends the wait.
        return Thread(main=slot == layout.SLOTS, waits=tuple(waits), any_of=more < 0)

    def _wait(self, target: int) -> Wait | None:
        cell, number = target & _CELL_MASK, max(target >> CELL_BITS, 0)
        if name := self.names.get(cell):
            return Wait(call=name.call, number=name.submitted, name=name.text)
        index = self.call_index.get(cell)
        if index is None:
            return None
        call = self.calls[index]
        if call.ordered and not number:
            number = self.submitted[call.group]
        return Wait(call=index, number=number)
