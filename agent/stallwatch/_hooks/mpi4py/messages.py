"""Point-to-point messages."""

from __future__ import annotations

from stallwatch import _ending, _waits
from stallwatch._hooks.mpi4py import communicators, requests
from stallwatch._hooks.mpi4py.patching import HOOK, replace_method
from stallwatch._replacing import argument, around
from stallwatch._sites import site_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from stallwatch._groups import Call
    from stallwatch._replacing import Arguments, Options, Watch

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
        group, ranks = communicators.lookup(comm) if isinstance(comm, _mpi.Comm) else (None, ())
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


def _unpack(arguments: Arguments, options: Options) -> tuple[Any, Arguments]:
    """The communicator and what follows it. A class method of ``Message`` takes that first."""
    if not isinstance(arguments[0], type):
        return arguments[0], arguments[1:]
    return argument(arguments, options, 1, "comm"), arguments[2:]


def _end(wait: tuple[list[Call], int], result: object, error: BaseException | None) -> None:
    _waits.end(wait[1])
    if isinstance(error, Exception):
        _ending.raised_by_framework(error)
        wait[0][0].group.doubt()


def _watch_blocking(message: _Message) -> Watch:
    def begin(arguments: Arguments, options: Options, frame: FrameType | None) -> Any:
        calls = message.calls(*_unpack(arguments, options), options, frame)
        if not calls:
            return None
        first, *more = [call.submit() for call in calls]
        return calls, _waits.begin(first, more)

    return around(HOOK, begin, _end)


def _watch_poll(message: _Message) -> Watch:
    def polled(given: Any, match: object, error: BaseException | None) -> None:
        arguments, options, frame = given
        if match is not None:
            for call in message.calls(*_unpack(arguments, options), options, frame):
                call.submit()

    return around(HOOK, lambda *given: given, polled)


def install(mpi: Any) -> None:
    global _mpi
    _mpi = mpi
    for family, halves in _HALVES.items():
        lower = family.lower()
        for op in (family, lower):
            replace_method(mpi.Comm, op, _watch_blocking(_Message(op, halves, True)))
        for op in (f"I{lower}", f"i{lower}", f"{family}_init"):
            calls = _Message(op, halves, False).calls
            replace_method(mpi.Comm, op, requests.watch_start(calls, op.endswith("_init")))
    for op in ("Probe", "probe"):
        replace_method(mpi.Comm, op, _watch_blocking(_Message(op, (("probe", 0, "tag"),), True)))
    for op, as_class_method, watch in (
        ("Mprobe", "Probe", _watch_blocking),
        ("mprobe", "probe", _watch_blocking),
        ("Improbe", "Iprobe", _watch_poll),
        ("improbe", "iprobe", _watch_poll),
    ):
        replace_method(mpi.Comm, op, watch(_Message(op, _MATCH, True)))
        replace_method(mpi.Message, as_class_method, watch(_Message(op, _MATCH, True)))
