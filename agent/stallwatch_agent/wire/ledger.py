"""What one rank has submitted, and what it waits for."""

from typing import Annotated, Literal

from msgspec import Meta

from stallwatch_agent.wire.base import MAX_RANKS, Count, Name, RankNumber, Seconds, Struct, Text

Bound = Annotated[int, Meta(ge=-MAX_RANKS, le=2 * MAX_RANKS)]
Run = tuple[RankNumber, Bound, Bound]
"""The arguments of a ``range`` of global ranks."""

OUTSIDER = MAX_RANKS - 1
"""Stands for the rank of any process outside the job's world, such as one that MPI spawned."""
MAX_GROUPS = 4096
MAX_CALLS = 16384
MAX_PATHS = 512
MAX_DEPTH = 512
MAX_LINES = 4096
MAX_SWITCHES = 16
MAX_UNCONFIRMED = 128

LineIndexes = Annotated[tuple[Count, ...], Meta(max_length=MAX_DEPTH)]
"""A call path, outermost frame first."""

Needs = Literal["all", "root", "none", "join", "leave", "send", "recv", "probe"]
"""What must happen before a call can return.

``all`` members have submitted it; its ``root`` has; ``none``, since it may be buffered; all members
``join``, and meanwhile this rank stands in for whatever they submit; all members ``leave`` or
end. The rest are messages, of which a ``probe`` waits like a ``recv`` but consumes nothing.
"""


class Site(Struct, frozen=True, kw_only=True):
    """A line of the user's own code."""

    where: Text
    function: Name = ""
    path: Annotated[tuple[Text, ...], Meta(max_length=64)] = ()
    """What encloses it, outermost first: ``for f.py:3``, ``if f.py:5``, ``call f.py:6``."""


class Block(Struct, frozen=True, array_like=True):
    """A loop's body, or one side of a branch."""

    kind: Literal["for", "if", "else"]
    line: Count
    text: Name = ""
    """Its heading, such as ``if rank == 0:``."""


class Jump(Struct, frozen=True, array_like=True):
    """A statement by which a rank may get past a line, with the condition that it stands under."""

    kind: Literal["break", "continue", "return"]
    line: Count
    guard: Block
    loop: Count = 0
    """The line of the innermost loop around it."""


class Line(Struct, frozen=True, array_like=True):
    """One frame of a call path. A library's file is named from its package on."""

    file: Text
    number: Count
    function: Name = ""
    user: bool = False
    source: Name = ""
    """Only for the user's own lines."""
    blocks: Annotated[tuple[Block, ...], Meta(max_length=32)] = ()
    """Those around it in its function, outermost first."""
    jumps: Annotated[tuple[Jump, ...], Meta(max_length=16)] = ()


class Group(Struct, frozen=True, kw_only=True):
    """A communicator, process group or process set."""

    key: Name
    """The same on every member."""
    label: Name
    pairing: Literal["order", "name"]
    members: Annotated[tuple[Run, ...], Meta(max_length=65536)]
    remote: Annotated[tuple[Run, ...], Meta(max_length=65536)] = ()
    """The other side of an intercommunicator. Its collectives are sure to need only those."""
    exact: bool = True
    """False where operations may have gone unseen, so that its counts prove nothing."""
    submitted: Count = 0
    """Collectives paired by order; messages are not among them."""
    recent: Annotated[tuple[Count, ...], Meta(max_length=64)] = ()
    """Indexes of the latest calls, oldest first. By name, a burst from one call counts once."""
    steps: Annotated[tuple[Count, ...], Meta(max_length=64)] = ()
    """For each of ``recent``, the steps made before it. Empty if none were counted."""
    turns: Count = 0
    """By name: how long ``recent`` would be if nothing were forgotten."""
    timeout_s: Seconds | None = None
    """The framework gives up on an operation that has waited for this long."""
    on_device: bool = False
    """Its calls return once they are queued. Its counts end where the device is known to stand."""
    has_queued: bool = False
    """The host has submitted more than is counted, behind an operation that is pending."""
    sizes: Annotated[tuple[Count, ...], Meta(max_length=64)] = ()
    """For each of ``recent``, the bytes on which all members must agree, or 0. Only on a device."""


class Call(Struct, frozen=True, kw_only=True):
    """One operation, made on one path with the same arguments, and how often."""

    group: Count
    op: Name
    needs: Needs
    site: Site
    submitted: Count
    pending: Count = 0
    """How many have not been seen to complete."""
    peer: RankNumber | None = None
    """The root of a collective or the other end of a message; ``None`` receives from anyone."""
    tag: Count | None = None
    """``None`` receives any tag. Large tags are folded, so equal ones only may match.

    Sends whose tags were forgotten have ``None`` too, and may match any receive.
    """
    shape: Name | None = None
    dtype: Name | None = None
    blocking: bool = False
    """It cannot be pending unless a thread waits in it."""
    soft: bool = False
    """It can stay inside the call, or leave it, for reasons of its own: pickling, a timeout."""
    computes: bool = False
    """It is part of a graph, and counts as submitted from the moment that the graph is entered.

    So while no peer is behind, a thread inside it is computing or reading input, not waiting.
    """
    path: Count | None = None
    """An index into the ledger's paths."""
    first: Count = 0
    last: Count = 0
    """Its first and its latest place in its group's history, from 1."""
    first_step: Count = 0
    turns: Count = 0
    """By name: how many places it has had there."""


class Tensors(Struct, frozen=True, kw_only=True):
    """Operations paired by name whose counts are equal."""

    call: Count
    names: Annotated[tuple[Name, ...], Meta(max_length=8192)]
    submitted: Count
    pending: bool = False


class Wait(Struct, frozen=True, kw_only=True):
    """One submitted operation that a thread is blocked on."""

    call: Count
    number: Count = 0
    """Its place, from 1, among its group's collectives, or among those of its name."""
    name: Name | None = None


class Thread(Struct, frozen=True, kw_only=True):
    """The main thread, or another that has communicated and is still alive."""

    main: bool = True
    waits: Annotated[tuple[Wait, ...], Meta(max_length=64)] = ()
    any_of: bool = False
    """One completion is enough to wake it."""
    drives: bool = False
    """The ledger's ``unconfirmed`` operations hold up this thread, and not the main one."""


class Ledger(Struct, frozen=True, kw_only=True):
    """A rank's operations and waits, without its identity: ranks that did the same share one."""

    groups: Annotated[tuple[Group, ...], Meta(max_length=MAX_GROUPS)] = ()
    calls: Annotated[tuple[Call, ...], Meta(max_length=MAX_CALLS)] = ()
    tensors: Annotated[tuple[Tensors, ...], Meta(max_length=8192)] = ()
    threads: Annotated[tuple[Thread, ...], Meta(max_length=64)] = ()
    unconfirmed: Annotated[tuple[Wait, ...], Meta(max_length=MAX_UNCONFIRMED)] = ()
    """What its device must complete to go on, and may have completed unseen. Oldest first."""
    is_closing: bool = False
    """It is shutting its groups down, and will submit no more to them."""
    lacks_groups: bool = False
    """Some idle groups have made room for others, so a missing one may well have been used."""
    lines: Annotated[tuple[Line, ...], Meta(max_length=MAX_LINES)] = ()
    paths: Annotated[tuple[LineIndexes, ...], Meta(max_length=MAX_PATHS)] = ()
    switches: Annotated[tuple[tuple[Name, Line], ...], Meta(max_length=MAX_SWITCHES)] = ()
    """Lines in the user's files that steer a library's loop, each after the name that it uses."""

    def __post_init__(self) -> None:
        if any(step == 0 for group in self.groups for _, _, step in group.members + group.remote):
            raise ValueError("a run of members has a step of 0")
        if any(call.group >= len(self.groups) for call in self.calls):
            raise ValueError("a call names a group that the ledger does not hold")
        indexes = [index for group in self.groups for index in group.recent]
        indexes += [tensors.call for tensors in self.tensors]
        indexes += [wait.call for thread in self.threads for wait in thread.waits]
        indexes += [wait.call for wait in self.unconfirmed]
        if indexes and max(indexes) >= len(self.calls):
            raise ValueError("an entry names a call that the ledger does not hold")
        if any(call.path is not None and call.path >= len(self.paths) for call in self.calls):
            raise ValueError("a call names a path that the ledger does not hold")
        if any(path and max(path) >= len(self.lines) for path in self.paths):
            raise ValueError("a path names a line that the ledger does not hold")
        if any(group.steps and len(group.steps) != len(group.recent) for group in self.groups):
            raise ValueError("a group's steps do not match its history")
        if any(group.sizes and len(group.sizes) != len(group.recent) for group in self.groups):
            raise ValueError("a group's sizes do not match its history")
