"""Point-to-point messages."""

from __future__ import annotations

import sys

from stallwatch import _ending, _waits
from stallwatch._guard import hide_wrapper
from stallwatch._hooks.mpi4py import communicators, requests
from stallwatch._hooks.mpi4py.patching import HOOK, argument, replace
from stallwatch._sites import site_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from stallwatch._groups import Call
    from stallwatch._hooks.mpi4py.patching import Method

    Half = tuple[str, int, str]

# Each half of a call: what it needs, where its peer stands among the arguments, and the name of
# its tag, which comes next.
_SEND = (("send", 1, "tag"),)
_RECV = (("recv", 1, "tag"),)
_EXCHANGE = (("recv", 4, "recvtag"), ("send", 1, "sendtag"))
_REPLACE = (("recv", 3, "recvtag"), ("send", 1, "sendtag"))
_MATCH = (("recv", 0, "tag"),)
_HALVES = {
    **dict.fromkeys(("Send", "Ssend", "Bsend", "Rsend"), _SEND),
    "Recv": _RECV,
    "Sendrecv": _EXCHANGE,
    "Sendrecv_replace": _REPLACE,
}

_mpi: Any = None


class _Message:
    def __init__(self, op: str, halves: tuple[Half, ...], blocking: bool) -> None:
        self.op = op
        self.halves = halves
        self.blocking = blocking

    def calls(
        self,
        comm: Any,
        arguments: tuple[Any, ...],
        options: dict[str, Any],
        frame: FrameType | None,
    ) -> list[Call]:
        group, ranks = communicators.lookup(comm)
        if group is None:
            return []
        site, calls = site_of(frame), []
        for needs, peer_at, tag_name in self.halves:
            sends = needs == "send"
            peer_name = "dest" if sends else "source"
            peer = argument(arguments, options, peer_at, peer_name, _mpi.ANY_SOURCE)
            tag = argument(arguments, options, peer_at + 1, tag_name, 0 if sends else _mpi.ANY_TAG)
            if not (hasattr(peer, "__index__") and hasattr(tag, "__index__")):
                return []  # MPI is about to refuse it.
            from_anyone = not sends and peer == _mpi.ANY_SOURCE
            if from_anyone or 0 <= peer < len(ranks):
                calls.append(
                    group.call(
                        site,
                        self.op,
                        needs,
                        None if from_anyone else ranks[peer],
                        None if tag == _mpi.ANY_TAG else int(tag),
                        blocking=self.blocking,
                        # It may be pickling, or copying into a buffer, rather than waiting.
                        soft=sends and (self.op in ("send", "sendrecv") or "bs" in self.op.lower()),
                    )
                )
        return calls


def _begin(message: _Message, *arguments: Any) -> tuple[list[Call], int] | None:
    calls = message.calls(*arguments)
    if not calls:
        return None
    first, *more = [call.submit() for call in calls]
    return calls, _waits.begin(first, more)


def _watch_blocking(real: Method, message: _Message) -> Method:
    def blocking(self: Any, *arguments: Any, **options: Any) -> Any:
        wait = HOOK.attempt(_begin, message, self, arguments, options, sys._getframe().f_back)
        try:
            return real(self, *arguments, **options)
        except Exception as error:
            _ending.raised_by_framework(error)
            if wait:
                wait[0][0].group.doubt()
            hide_wrapper(error)
            raise
        finally:
            if wait:
                HOOK.attempt(_waits.end, wait[1])

    return blocking


def _matched(message: _Message, *arguments: Any) -> None:
    for call in message.calls(*arguments):
        call.submit()


def _watch_poll(real: Method, message: _Message) -> Method:
    def poll(self: Any, *arguments: Any, **options: Any) -> Any:
        result = real(self, *arguments, **options)
        if result is not None:
            HOOK.attempt(_matched, message, self, arguments, options, sys._getframe().f_back)
        return result

    return poll


def install(mpi: Any) -> None:
    global _mpi
    _mpi = mpi
    for family, halves in _HALVES.items():
        lower = family.lower()
        for op in (family, lower):
            replace(mpi.Comm, op, _watch_blocking, _Message(op, halves, True))
        for op in (f"I{lower}", f"i{lower}", f"{family}_init"):
            calls = _Message(op, halves, False).calls
            replace(mpi.Comm, op, requests.watch_start, calls, op.endswith("_init"))
    for op in ("Probe", "probe"):
        replace(mpi.Comm, op, _watch_blocking, _Message(op, (("probe", 0, "tag"),), True))
    for op in ("Mprobe", "mprobe"):
        replace(mpi.Comm, op, _watch_blocking, _Message(op, _MATCH, True))
    for op in ("Improbe", "improbe"):
        replace(mpi.Comm, op, _watch_poll, _Message(op, _MATCH, True))
    # The same two, as class methods that take the communicator first.
    for op, method in (("Probe", "Mprobe"), ("probe", "mprobe")):
        replace(mpi.Message, op, _watch_through_comm, method)
    for op, method in (("Iprobe", "Improbe"), ("iprobe", "improbe")):
        replace(mpi.Message, op, _watch_through_comm, method)


def _watch_through_comm(real: Method, method: str) -> Method:
    watch = _watch_poll if method.lower() == "improbe" else _watch_blocking
    message = _Message(method, _MATCH, True)

    def probe(cls: type, comm: Any, *arguments: Any, **options: Any) -> Any:
        watched = watch(lambda *given, **named: real(cls, *given, **named), message)
        return watched(comm, *arguments, **options)

    return probe
