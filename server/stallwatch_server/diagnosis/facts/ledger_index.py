"""A ledger, indexed for the questions that diagnosis asks of it."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from stallwatch_agent.wire.ledger import OUTSIDER, Call, Group, Ledger, Tensors, Thread, Wait
from stallwatch_server.diagnosis.facts.paths import Path, PathKey, key_of, path_from, thread_of

MESSAGES = ("send", "recv", "probe")


class Pairing(NamedTuple):
    """What the members' collectives must have in common to complete."""

    op: str
    root: int | None
    size: int

    def clashes_with(self, other: "Pairing") -> bool:
        return self[:2] != other[:2] or 0 != self.size != other.size != 0


_BARRIER_ON_A_DEVICE = Pairing("all_reduce", None, 4)
"""NCCL has none, so PyTorch adds up one float."""


@dataclass(eq=False)
class LedgerIndex:
    ledger: Ledger

    def group_of(self, call: Call) -> Group:
        return self.ledger.groups[call.group]

    def call_of(self, wait: Wait) -> Call:
        return self.ledger.calls[wait.call]

    @cached_property
    def groups(self) -> dict[str, Group]:
        return {group.key: group for group in self.ledger.groups}

    @cached_property
    def _paths(self) -> list[Path]:
        return [tuple(self.ledger.lines[at] for at in path) for path in self.ledger.paths]

    def path(self, call: Call) -> Path:
        return path_from(call.site) if call.path is None else self._paths[call.path]

    def path_key(self, call: Call) -> PathKey:
        return key_of(self.path(call)) if call.path is None else self._keys[call.path]

    @cached_property
    def _keys(self) -> list[PathKey]:
        return list(map(key_of, self._paths))

    @cached_property
    def busiest(self) -> Call | None:
        """The collective that it has made most often, which in a training job is each step's."""
        calls = (call for call in self.ledger.calls if call.needs not in MESSAGES)
        return max(calls, key=lambda call: call.turns or call.submitted, default=None)

    @cached_property
    def main(self) -> Thread:
        """The main thread, or the one that waits in its place because it runs the training loop."""
        main = next((thread for thread in self.ledger.threads if thread.main), Thread())
        waiting = [thread for thread in self.ledger.threads if thread.waits]
        if main.waits or self.busiest is None:
            return main
        if not waiting:
            return next((thread for thread in self.ledger.threads if thread.drives), main)
        if loop := thread_of(self.path(self.busiest)):
            for thread in waiting:
                if thread_of(self.path(self.call_of(thread.waits[0]))) == loop:
                    return thread
        return main

    @cached_property
    def other_threads(self) -> list[Thread]:
        """The rest of those that have communicated."""
        others = [thread for thread in self.ledger.threads if thread is not self.main]
        if not self.main.main and all(thread_of(self.path(call)) for call in self.ledger.calls):
            return [thread for thread in others if not thread.main]
        return others

    @cached_property
    def is_leaving(self) -> bool:
        if self.ledger.is_closing:
            return not self.main.waits
        return any(call.needs == "leave" for call in self.ledger.calls)

    @cached_property
    def waits_for_messages(self) -> bool:
        waits = (wait for thread in self.ledger.threads for wait in thread.waits)
        return any(self.call_of(w).needs in MESSAGES for w in (*waits, *self.ledger.unconfirmed))

    def waiting_for(self, waits: list[Wait]) -> "LedgerIndex":
        """Index the same ledger, with these as the waits of its main thread."""
        main = replace(self.main, waits=tuple(waits))
        others = (thread for thread in self.ledger.threads if thread is not self.main)
        return LedgerIndex(replace(self.ledger, threads=(main, *others), unconfirmed=()))

    @cached_property
    def _calls_by_group(self) -> dict[str, list[Call]]:
        calls: dict[str, list[Call]] = {}
        for call in self.ledger.calls:
            calls.setdefault(self.group_of(call).key, []).append(call)
        return calls

    def calls_in(self, key: str) -> list[Call]:
        return self._calls_by_group.get(key, [])

    def is_exact_in(self, key: str) -> bool:
        """Whether it shows all that the rank has submitted to that group, be that nothing."""
        group = self.groups.get(key)
        return group.exact if group else not self.ledger.lacks_groups

    def history(self, key: str) -> list[Call]:
        """The group's latest collectives, oldest first."""
        group = self.groups.get(key)
        return [self.ledger.calls[at] for at in group.recent] if group else []

    def call_at(self, key: str, number: int) -> Call | None:
        """The collective with this place in a group that pairs by order, if it is remembered."""
        group = self.groups.get(key)
        if group is None or group.pairing != "order":
            return None
        if not 0 <= group.submitted - number < len(group.recent):
            return None
        return self.ledger.calls[group.recent[number - group.submitted - 1]]

    def size_at(self, key: str, number: int) -> int:
        """The bytes of that collective, if all members must agree on them. Otherwise 0."""
        group = self.groups.get(key)
        if group is None or not 0 <= group.submitted - number < len(group.sizes):
            return 0
        return group.sizes[number - group.submitted - 1]

    def pairing_at(self, key: str, number: int) -> Pairing | None:
        if (call := self.call_at(key, number)) is None:
            return None
        if call.op == "barrier" and self.groups[key].on_device:
            return _BARRIER_ON_A_DEVICE
        return Pairing(call.op, call.peer, self.size_at(key, number))

    @cached_property
    def tensors(self) -> dict[tuple[str, str, str], Tensors]:
        """By group, operation and name."""
        found = {}
        for tensors in self.ledger.tensors:
            call = self.ledger.calls[tensors.call]
            key = self.group_of(call).key
            found.update({(key, call.op, name): tensors for name in tensors.names})
        return found

    @cached_property
    def joins(self) -> Counter[str]:
        """How many have completed, by group. Counts of names start again after each."""
        joins: Counter[str] = Counter()
        for call in self.ledger.calls:
            if call.needs == "join":
                joins[self.group_of(call).key] += completed(call)
        return joins

    def is_joining(self, key: str) -> bool:
        return any(call.needs == "join" and call.pending for call in self.calls_in(key))


def has_outsiders(group: Group) -> bool:
    return any(OUTSIDER in range(*run) for run in group.members)


def completed(call: Call) -> int:
    return max(call.submitted - call.pending, 0)


def difference(one: Call, other: Call) -> str | None:
    """What is sure to keep two collectives from pairing."""
    if one.op != other.op:
        return "operation"
    if one.peer != other.peer:
        return "root"
    return None


def signature_difference(one: Call, other: Call) -> str | None:
    """A hint only: a signature is that of a call's first submission, or of one that failed."""
    if one.dtype and other.dtype and one.dtype != other.dtype:
        return "type"
    if one.shape and other.shape and one.shape != other.shape:
        return "shape"
    return None
