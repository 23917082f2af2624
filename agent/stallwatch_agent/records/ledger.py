"""Turns a record's counters into the ledger that a report carries."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from stallwatch import _layout as layout
from stallwatch._layout import CELL_BITS, CELL_MASK, WORD
from stallwatch_agent.records.device import DeviceQueue
from stallwatch_agent.records.entries import CallEntry, GroupEntry
from stallwatch_agent.records.reader import RecordReader
from stallwatch_agent.records.sites import NOWHERE
from stallwatch_agent.wire.base import clip
from stallwatch_agent.wire.ledger import (
    MAX_CALLS,
    MAX_GROUPS,
    MAX_UNCONFIRMED,
    Call,
    Group,
    Ledger,
    Site,
    Tensors,
    Thread,
    Wait,
)
from stallwatch_agent.wire.report import NEVER_S

_RECENT_SINGLE_NAMES = 64
_MESSAGE_SITES_KEPT = 256


class _Name(NamedTuple):
    text: str
    call: int
    submitted: int
    pending: bool
    stamp: int


def read_ledger(record: RecordReader, has_thread: Callable[[int], bool]) -> Ledger:
    return _LedgerBuilder(record, has_thread).build()


@dataclass
class _Merged:
    """Calls that are one to the diagnosis, such as finished messages of many lines."""

    entry: CallEntry
    site: Site
    cells: list[int] = field(default_factory=list)
    earlier: int = 0


class _LedgerBuilder:
    def __init__(self, record: RecordReader, has_thread: Callable[[int], bool]) -> None:
        self.record = record
        self.slots = record.living_slots(has_thread)
        self.queue = DeviceQueue(record, self.slots)
        # Sorted by meaning rather than by age, so that ranks which did the same are equal.
        self.groups = sorted(
            (group for group in record.groups.values() if group.world in record.facts.worlds),
            key=lambda group: group.name,
        )[:MAX_GROUPS]
        self.group_index = {group.key: index for index, group in enumerate(self.groups)}
        self.submitted: Counter[int] = Counter()
        merged = self._merge_calls()
        self.calls = merged[:MAX_CALLS]
        self.cut_short = {each.entry.group for each in merged[MAX_CALLS:]}
        self.call_index = {cell: n for n, call in enumerate(self.calls) for cell in call.cells}
        self.names = self._read_names()
        self.lines, paths = record.paths.table(self._frames_wanted())
        self.paths = tuple(dict.fromkeys(paths.values()))
        places = {path: at for at, path in enumerate(self.paths)}
        self.path_index = {frame: places[path] for frame, path in paths.items()}

    def _frames_wanted(self) -> dict[int, None]:
        """List the frames of the collectives, those that were made latest in their group first."""
        word = self.record.count

        def age(call: CallEntry) -> int:
            latest = self.submitted[call.group] or word(call.group + layout.GROUP_HISTORY_LENGTH)
            return latest - self._last(call.key)

        calls = [call.entry for call in self.calls if call.entry.needs not in layout.MESSAGES]
        return dict.fromkeys(call.frame for call in sorted(calls, key=age))

    def _merge_calls(self) -> list[_Merged]:
        record = self.record
        # A thread may be held up in handing over a call's very first operation.
        awaited = {target & CELL_MASK for slot in record.slots() for target in self._targets(slot)}
        calls = [
            call
            for cell, call in record.calls.items()
            if call.group in self.group_index and (self._made(cell) or cell in awaited)
        ]
        is_large = sum(call.needs in layout.MESSAGES for call in calls) > _MESSAGE_SITES_KEPT
        merged: dict[object, _Merged] = {}

        def add(call: CallEntry, site: Site) -> _Merged:
            kind = call.group, call.op, call.needs, call.peer, call.tag
            frame = None if call.needs in layout.MESSAGES else call.frame
            key = kind, site, frame, site.where and (call.soft, call.computes)
            return merged.get(key) or merged.setdefault(key, _Merged(call, site))

        for call in calls:
            # Of messages that are over, only the counts matter.
            is_over = (
                call.needs in layout.MESSAGES and call.key not in awaited and not self._open(call)
            )
            site = NOWHERE if is_large and is_over else record.sites.get(call.site)
            add(call, site).cells.append(call.key)
            self.submitted[call.group] += self._made(call.key) * call.ordered
        for group in self.groups:
            for op, needs, peer, tag, count in group.earlier:
                if needs in (*layout.MESSAGES, "leave", "join") or group.pairing == "name":
                    call = CallEntry(
                        key=0, group=group.key, site=-1, op=op, needs=needs, peer=peer, tag=tag
                    )
                    add(call, NOWHERE).earlier += count
                else:
                    self.submitted[group.key] += count
        return list(merged.values())

    def _made(self, cell: int) -> int:
        return max(self.record.count(cell) - self.queue.held_back[cell], 0)

    def _last(self, cell: int) -> int:
        if self.queue.held_back[cell]:
            return self.queue.latest_number.get(cell, 0)
        return self.record.count(cell + layout.CALL_LAST)

    def _open(self, call: CallEntry) -> int:
        """Count its operations that have returned and not completed."""
        completed = self.record.count(call.key + layout.CALL_COMPLETED)
        return 0 if call.blocking else max(self._made(call.key) - completed, 0)

    def build(self) -> Ledger:
        threads = list(map(self._thread, self.slots))
        if self.record.word(layout.THREADS_UNSEEN):
            threads.append(Thread(main=False))
        waited_in = Counter(wait.call for thread in threads for wait in thread.waits)
        return Ledger(
            groups=tuple(map(self._group, self.groups)),
            calls=tuple(self._call(call, waited_in[i]) for i, call in enumerate(self.calls)),
            tensors=self._tensors(),
            threads=tuple(threads),
            unconfirmed=tuple(filter(None, map(self._wait, self.queue.unconfirmed)))[
                -MAX_UNCONFIRMED:
            ],
            is_closing=self.record.facts.is_closing,
            lacks_groups=bool(self.record.word(layout.GROUPS_DROPPED)),
            lines=self.lines,
            paths=self.paths,
            switches=self.record.paths.switches(),
        )

    def _group(self, group: GroupEntry) -> Group:
        submitted = self.submitted[group.key]
        ring = group.key + layout.GROUP_RING
        latest = submitted or self.record.count(group.key + layout.GROUP_HISTORY_LENGTH)
        recent: list[int] = []
        steps: list[int] = []
        sizes: list[int] = []
        newest = latest + self.queue.held_back_in[group.key]
        # The oldest entry may already belong to an operation that is not counted yet.
        for number in range(latest, max(latest - layout.RING_LENGTH + 1, 0), -1):
            entry = max(self.record.word(ring + number % layout.RING_LENGTH), 0)
            cell, step, size = entry & CELL_MASK, entry >> CELL_BITS, 0
            if queued := self.queue.collectives.get((group.key, number)):
                cell, step, size = queued.cell, queued.steps, queued.size
            elif number <= newest - layout.RING_LENGTH:
                break
            if cell not in self.call_index:
                break
            recent.append(self.call_index[cell])
            steps.append(step)
            sizes.append(size)
        is_inexact = self.record.word(group.key + layout.GROUP_INEXACT)
        return Group(
            key=clip(group.name),
            label=clip(group.label),
            pairing=group.pairing,
            members=group.members[:65536],
            remote=group.remote[:65536],
            exact=not (is_inexact or group.key in self.cut_short),
            submitted=submitted,
            recent=tuple(reversed(recent)),
            steps=tuple(reversed(steps)) if any(steps) else (),
            turns=0 if submitted else latest,
            timeout_s=group.timeout_s and min(group.timeout_s, NEVER_S),
            on_device=group.on_device,
            has_queued=group.key in self.queue.held_back_in,
            sizes=tuple(reversed(sizes)) if any(sizes) else (),
        )

    def _call(self, merged: _Merged, waiting_threads: int) -> Call:
        call = merged.entry
        entries = [self.record.calls[cell] for cell in merged.cells]

        def words(offset: int) -> list[int]:
            return [self.record.count(cell + offset) for cell in merged.cells]

        return Call(
            group=self.group_index[call.group],
            op=clip(call.op),
            needs=call.needs,
            site=merged.site,
            submitted=merged.earlier + sum(map(self._made, merged.cells)),
            pending=waiting_threads if call.blocking else sum(map(self._open, entries)),
            peer=call.peer,
            tag=call.tag,
            shape=call.shape and clip(call.shape),
            dtype=call.dtype and clip(call.dtype),
            blocking=call.blocking,
            soft=call.soft,
            computes=call.computes,
            path=None if call.needs in layout.MESSAGES else self.path_index.get(call.frame),
            first=min(words(layout.CALL_FIRST), default=0),
            last=max(map(self._last, merged.cells), default=0),
            first_step=min(words(layout.CALL_FIRST_STEP), default=0),
            turns=sum(words(layout.CALL_TURNS)),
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
                    text.rstrip(b"\0").decode(errors="replace"),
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

    def _targets(self, slot: int) -> list[int]:
        first = self.record.word(slot + layout.SLOT_TARGET)
        if self.record.is_off("communication"):  # That wait may long be over.
            return []
        if self.queue.pending and slot == self.queue.slot:
            return self.queue.pending
        if not first:
            return []
        offsets = range(min(abs(self.record.word(slot + layout.SLOT_MORE)), layout.MORE_TARGETS))
        return [first, *(self.record.word(slot + layout.SLOT_TARGETS + i) for i in offsets)]

    def _thread(self, slot: int) -> Thread:
        targets = self._targets(slot)
        more = self.record.word(slot + layout.SLOT_MORE) if targets else 0
        waits = [wait for wait in map(self._wait, targets) if wait is not None]
        if more < 0 and len(waits) < len(targets):
            waits = []  # One that is not understood may be the one that ends the wait.
        is_main = slot == layout.SLOTS
        drives = not is_main and slot == self.queue.slot and bool(self.queue.unconfirmed)
        return Thread(main=is_main, waits=tuple(waits), any_of=more < 0, drives=drives)

    def _wait(self, target: int) -> Wait | None:
        cell, number = target & CELL_MASK, max(target >> CELL_BITS, 0)
        if name := self.names.get(cell):
            return Wait(call=name.call, number=name.submitted, name=name.text)
        index = self.call_index.get(cell)
        if index is None:
            return None
        merged = self.calls[index]
        if merged.entry.ordered:
            return Wait(call=index, number=number or self.submitted[merged.entry.group])
        others = (self.record.calls[other] for other in merged.cells if other != cell)
        done = sum(self._made(other.key) - self._open(other) for other in others)
        return Wait(call=index, number=number and number + done + merged.earlier)
