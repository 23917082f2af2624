"""Collectives, including those that make communicators."""

from __future__ import annotations

import sys
from functools import partial
from time import monotonic_ns

from stallwatch import _ending, _waits
from stallwatch._groups import describe
from stallwatch._guard import hide_wrapper
from stallwatch._hooks.mpi4py import communicators, requests
from stallwatch._hooks.mpi4py.patching import HOOK, replace_method
from stallwatch._layout import RING_LENGTH, SLOT_WAITED_NS
from stallwatch._record import record
from stallwatch._replacing import argument, around
from stallwatch._sites import deciding_frames, site_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from stallwatch._groups import Call, Signature
    from stallwatch._replacing import Arguments, Function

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

_mpi: Any = None


class _Collective:
    def __init__(self, method: str, family: str, blocking: bool) -> None:
        self.op = "Barrier" if method == "barrier" else method
        self.family = family
        self.blocking = blocking
        self.pickles = method.islower()
        positions = _TO_ROOT.get(family) or _FROM_ROOT.get(family)
        self.root_at = positions[self.pickles] if positions else -1

    def signature(self, arguments: tuple[Any, ...]) -> Signature:
        """Only where every rank must give the same one."""
        if self.pickles or self.family not in ("Allreduce", "Reduce", "Bcast"):
            return None, None
        for buffer in arguments[:2]:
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

    def call(
        self,
        comm: Any,
        arguments: tuple[Any, ...],
        options: dict[str, Any],
        frame: FrameType | None,
    ) -> Call | None:
        group, ranks = communicators.lookup(comm)
        if group is None:
            return None
        has_root = self.root_at >= 0
        given: Any = has_root and argument(arguments, options, self.root_at, "root", 0)
        if comm.Is_inter():
            # Only some of its members are told which rank the root is.
            gathers = self.family in _TO_ROOT and given == _mpi.ROOT
            needs = self._needs(False) if not has_root else "all" if gathers else "none"
            return group.call(site_of(frame), self.op, needs, blocking=self.blocking)
        root, is_root = None, False
        if has_root:
            if not hasattr(given, "__index__") or not 0 <= given < len(ranks):
                return None  # MPI is about to refuse it.
            root, is_root = ranks[given], comm.Get_rank() == given
        return group.call(
            site_of(frame),
            self.op,
            self._needs(is_root),
            root,
            blocking=self.blocking,
            signature=lambda: self.signature(arguments),
        )


def _went_wrong(collective: _Collective, call: Call, arguments: Any, error: Exception) -> None:
    _ending.raised_by_framework(error)
    call.group.doubt()
    if collective.signature(arguments)[0] is not None:
        call.redescribe(collective.signature(arguments))


def _remember(shortcut: dict[int, Any], frames: list[FrameType], entry: Any) -> None:
    """Each position leads to its code, and then to the entry or to the positions of its callers."""
    for frame in frames[:-1]:
        code, callers, _ = shortcut.get(frame.f_lasti, (None, None, None))
        if code is not frame.f_code or callers is None:
            callers = {}
            shortcut[frame.f_lasti] = frame.f_code, callers, None
        shortcut = callers
    if frames:
        shortcut[frames[-1].f_lasti] = frames[-1].f_code, None, entry


def _watch_blocking(real: Function, collective: _Collective) -> Function:
    """The hot path, so ``Call.submit`` and ``_waits`` are written out in it."""
    shortcut: dict[int, Any] = {}
    communicators.shortcuts.append(shortcut)
    root_at = collective.root_at + 1  # The communicator comes first.
    current, get_frame = _waits.current, sys._getframe

    def find(arguments: Any, options: Any, frame: FrameType | None) -> Any:
        is_comm = bool(arguments) and isinstance(arguments[0], _mpi.Comm)
        call = collective.call(arguments[0], arguments[1:], options, frame) if is_comm else None
        if call is None:
            return None
        _waits.own_slot()
        root = argument(arguments, options, root_at, "root", 0) if root_at else None
        group = call.group
        entry = (arguments[0], root, call, call.cell, call.submissions, group.sequence, group.ring)
        _remember(shortcut, deciding_frames(frame), entry)
        return entry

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
            entry = HOOK.attempt(find, arguments, options, get_frame().f_back)
            if entry is None:
                try:
                    return real(*arguments, **options)
                except BaseException as error:
                    hide_wrapper(error)
                    raise
            comm, root, call, cell, submissions, sequence, ring = entry
            slot = current.slot
        words = record.words
        words[ring + next(sequence) % RING_LENGTH] = cell
        words[cell] = next(submissions)
        words[slot] = cell
        began = monotonic_ns()
        try:
            return real(*arguments, **options) if options else real(*arguments)
        except BaseException as error:
            if isinstance(error, Exception):
                HOOK.attempt(_went_wrong, collective, call, arguments[1:], error)
            hide_wrapper(error)
            raise
        finally:
            words[slot] = 0
            words[slot + SLOT_WAITED_NS] += monotonic_ns() - began

    return blocking


def _calls_of(collective: _Collective, *arguments: Any) -> list[Call]:
    call = collective.call(*arguments)
    return [] if call is None else [call]


def _adopt(arguments: Arguments, comm: Any, error: BaseException | None) -> None:
    if error is None:
        parent = communicators.lookup(arguments[0])[0]
        communicators.register(comm, parent.key if parent else None)


def _adopt_connection(arguments: Arguments, comm: Any, error: BaseException | None) -> None:
    if error is None:
        communicators.register(comm, "")  # Its two sides have different parents.


def _freeing(arguments: Arguments, *_: object) -> None:
    if arguments and isinstance(arguments[0], _mpi.Comm):
        communicators.forget(arguments[0])


def _watch_maker(real: Function, collective: _Collective) -> Function:
    return around(HOOK, after=_adopt)(_watch_blocking(real, collective))


def install(mpi: Any) -> None:
    global _mpi
    _mpi = mpi
    for owner in (mpi.Comm, mpi.Intracomm, mpi.Intercomm, mpi.Topocomm, mpi.Cartcomm):
        defined = vars(owner)
        for family in (*_TO_ROOT, *_FROM_ROOT, *_NEED_ALL, *_NEED_SOME):
            for method in defined.keys() & {family, family.lower()}:
                collective = _Collective(method, family, True)
                replace_method(owner, method, partial(_watch_blocking, collective=collective))
            for method in defined.keys() & {f"I{family.lower()}", f"{family}_init"}:
                calls = partial(_calls_of, _Collective(method, family, False))
                replace_method(owner, method, requests.watch_start(calls, method.endswith("_init")))
        for method in defined.keys() & _MAKERS:
            collective = _Collective(method, method, True)
            replace_method(owner, method, partial(_watch_maker, collective=collective))
    # Not every member of the parent calls this one.
    replace_method(mpi.Intracomm, "Create_group", around(HOOK, after=_adopt))
    for method in _MAKERS_WITH_OTHERS:
        replace_method(mpi.Intracomm, method, around(HOOK, after=_adopt_connection))
    for method in ("Free", "free", "Disconnect"):
        replace_method(mpi.Comm, method, around(HOOK, _freeing))
