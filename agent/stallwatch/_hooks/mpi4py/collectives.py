"""Counts collectives, including those that make communicators, and shows the waits in them."""

from __future__ import annotations

import sys
from functools import partial
from time import monotonic_ns

from stallwatch import _ending, _waits
from stallwatch._groups import Call, describe
from stallwatch._guard import Invocation
from stallwatch._hooks.mpi4py import communicators, requests
from stallwatch._hooks.mpi4py.patching import HOOK, replace_method, wrap_method
from stallwatch._layout import (
    CALL_LAST,
    CELL_BITS,
    EXPLICIT_STEPS,
    OPTIMIZER_STEPS,
    RING_LENGTH,
    SLOT_WAITED_NS,
)
from stallwatch._paths import frames_from, path_of
from stallwatch._record import record
from stallwatch._replacing import hide_probe_frames
from stallwatch._types import Any, FrameType, Function, Steps

# Where the root stands among the arguments of the buffer form and of the pickle form.
_TO_ROOT = {"Gather": (2, 1), "Gatherv": (2, 0), "Reduce": (3, 2)}
_FROM_ROOT = {"Bcast": (1, 1), "Scatter": (2, 1), "Scatterv": (2, 0)}
_NEED_ALL = (
    *("Barrier", "Allreduce", "Allgather", "Allgatherv", "Alltoall"),
    *("Reduce_scatter", "Reduce_scatter_block"),
)
# These may finish without some of the members.
_NEED_SOME = (
    *("Scan", "Exscan", "Alltoallv", "Alltoallw", "Neighbor_allgather", "Neighbor_allgatherv"),
    *("Neighbor_alltoall", "Neighbor_alltoallv", "Neighbor_alltoallw"),
)
_MAKERS = (
    *("Dup", "Dup_with_info", "Clone", "Split", "Split_type", "Create", "Create_cart", "Sub"),
    *("Create_graph", "Create_dist_graph", "Create_dist_graph_adjacent", "Merge"),
)
_MAKERS_WITH_OTHERS = ("Create_intercomm", "Spawn", "Spawn_multiple", "Accept", "Connect")
"""These also wait for processes outside the parent, so they are no collectives of its own."""


class _Collective:
    def __init__(self, method: str, family: str, blocking: bool) -> None:
        self.op = "Barrier" if method == "barrier" else method
        self.family = family
        self.blocking = blocking
        self.pickles = method.islower()
        positions = _TO_ROOT.get(family) or _FROM_ROOT.get(family)
        self.root_at = positions[self.pickles] + 1 if positions else 0
        """Among all arguments, of which the communicator is the first. 0 if it has no root."""

    def signature(self, arguments: tuple[Any, ...]) -> tuple[str | None, str | None]:
        """Return the buffer's shape and type, where every rank must give the same."""
        if self.pickles or self.family not in ("Allreduce", "Reduce", "Bcast"):
            return None, None
        for buffer in arguments[1:3]:
            signature = describe(buffer[0] if isinstance(buffer, (list, tuple)) else buffer)
            if signature[0] is not None:
                return signature
        return None, None

    def _needs(self, is_root: bool) -> str:
        if self.family in _TO_ROOT:
            return "all" if is_root else "none"
        if self.family in _FROM_ROOT:
            return "none" if is_root else "root"
        return "none" if self.family in _NEED_SOME else "all"

    def calls(self, invocation: Invocation) -> list[Call]:
        """Return the one call that counts it, or none if it cannot be watched."""
        comm = invocation.argument(0, "self")
        group, ranks = communicators.lookup(comm)
        if group is None:
            return []
        given, root = self.root_at and invocation.argument(self.root_at, "root", 0), None
        needs, signature = self._needs(False), partial(self.signature, invocation.args)
        path = path_of(invocation.frame)
        if comm.Is_inter():
            if self.root_at:  # Only some of its members are told which rank the root is.
                gathers = self.family in _TO_ROOT and given == communicators.mpi.ROOT
                needs = "all" if gathers else "none"
            return [group.call(path, self.op, needs, blocking=self.blocking)]
        if self.root_at:
            if not hasattr(given, "__index__") or not 0 <= given < len(ranks):
                return []  # MPI is about to refuse it.
            root, needs = ranks[given], self._needs(comm.Get_rank() == given)
        return [group.call(path, self.op, needs, root, blocking=self.blocking, signature=signature)]

    def failed(self, call: Call, arguments: tuple[Any, ...], error: BaseException | None) -> None:
        if isinstance(error, Exception):
            _ending.raised_by_framework(error)
            call.group.mark_inexact()
            if self.signature(arguments)[0] is not None:
                call.redescribe(self.signature(arguments))

    def wait(self, calls: list[Call], invocation: Invocation) -> Steps:
        yield from _waits.blocked(*[call.submit() for call in calls])
        for call in calls:
            self.failed(call, invocation.args, invocation.error)

    def make_communicator(self, invocation: Invocation) -> Steps:
        yield from self.wait(self.calls(invocation), invocation)
        _register(invocation)


def _remember(shortcut: dict[int, Any], frames: list[FrameType], entry: Any) -> None:
    """Cache ``entry`` under the frames' positions. Each leads to its callers, the last to it."""
    for frame in frames[:-1]:
        code, callers, _ = shortcut.get(frame.f_lasti, (None, None, None))
        if code is not frame.f_code or callers is None:
            callers = {}
            shortcut[frame.f_lasti] = frame.f_code, callers, None
        shortcut = callers
    if frames:
        shortcut[frames[-1].f_lasti] = frames[-1].f_code, None, entry


def _wrap_blocking(real: Function, collective: _Collective) -> Function:
    """Count a blocking collective. It is the hottest path: the guard and ``_waits`` are inlined."""
    shortcut: dict[int, Any] = {}
    communicators.shortcuts.append(shortcut)
    root_at, current, get_frame = collective.root_at, _waits.current, sys._getframe

    def take_long_way(invocation: Invocation) -> Steps:
        invocation.frame = invocation.frame and invocation.frame.f_back  # Past ``blocking``.
        calls = collective.calls(invocation)
        for call in calls:
            root = invocation.argument(root_at, "root", 0) if root_at else None
            comm, group = invocation.args[0], call.group
            entry = (comm, root, call, call.cell, call.submissions, group.sequence, group.ring)
            _remember(shortcut, frames_from(invocation.frame), entry)
        return collective.wait(calls, invocation)

    long_way = HOOK.intercept(real, take_long_way)

    def blocking(*arguments: Any, **options: Any) -> Any:
        slot = current.slot
        try:
            frame: Any = get_frame(1)
            code, callers, entry = shortcut[frame.f_lasti]
            while callers is not None and code is frame.f_code:
                frame = frame.f_back
                code, callers, entry = callers[frame.f_lasti]
            comm, root, call, cell, submissions, sequence, ring = entry
            if code is not frame.f_code or comm is not arguments[0]:
                slot = 0
            if root_at and root is not (
                arguments[root_at] if len(arguments) > root_at else options.get("root", 0)
            ):
                slot = 0
        except (LookupError, ValueError, TypeError, AttributeError):
            slot = 0
        if not slot:
            try:
                return long_way(*arguments, **options)
            except BaseException as error:
                hide_probe_frames(error)
                raise
        words = record.words
        words[cell + CALL_LAST] = number = next(sequence)
        steps = words[EXPLICIT_STEPS] or words[OPTIMIZER_STEPS]
        words[ring + number % RING_LENGTH] = steps << CELL_BITS | cell
        words[cell] = next(submissions)
        words[slot] = cell
        began = monotonic_ns()
        try:
            return real(*arguments, **options) if options else real(*arguments)
        except BaseException as error:
            HOOK.attempt(collective.failed, call, arguments, error)
            hide_probe_frames(error)
            raise
        finally:
            words[slot] = 0
            words[slot + SLOT_WAITED_NS] += monotonic_ns() - began

    return blocking


def _register(invocation: Invocation, has_one_parent: bool = True) -> None:
    if invocation.error is None:
        parent = communicators.lookup(invocation.args[0])[0]
        key = parent.key if parent else None
        communicators.register(invocation.result, key if has_one_parent else "")


def _register_result(has_one_parent: bool, invocation: Invocation) -> Steps:
    yield
    _register(invocation, has_one_parent)


def install(mpi: Any) -> None:
    for owner in (mpi.Comm, mpi.Intracomm, mpi.Intercomm, mpi.Topocomm, mpi.Cartcomm):
        defined = vars(owner)
        for family in (*_TO_ROOT, *_FROM_ROOT, *_NEED_ALL, *_NEED_SOME):
            for method in defined.keys() & {family, family.lower()}:
                collective = _Collective(method, family, True)
                replace_method(owner, method, partial(_wrap_blocking, collective=collective))
            for method in defined.keys() & {f"I{family.lower()}", f"{family}_init"}:
                requests.wrap_start(owner, method, _Collective(method, family, False).calls)
        for method in defined.keys() & _MAKERS:
            wrap_method(owner, method, _Collective(method, method, True).make_communicator)
    # Not every member of the parent calls this one.
    wrap_method(mpi.Intracomm, "Create_group", partial(_register_result, True))
    for method in _MAKERS_WITH_OTHERS:
        wrap_method(mpi.Intracomm, method, partial(_register_result, False))
    for method in ("Free", "free", "Disconnect"):
        wrap_method(mpi.Comm, method, lambda each: communicators.forget(each.argument(0, "self")))
