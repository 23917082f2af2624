"""Counts point-to-point messages, and shows the waits for them."""

from __future__ import annotations

from stallwatch import _ending, _waits
from stallwatch._groups import Call
from stallwatch._guard import Invocation
from stallwatch._hooks.mpi4py import communicators, requests
from stallwatch._hooks.mpi4py.patching import wrap_method
from stallwatch._paths import path_of
from stallwatch._types import Any, Steps

# Each half of a call: what it needs, where its peer stands among the arguments that follow the
# communicator, and the name of its tag, which comes next.
_HALVES = {
    **dict.fromkeys(("Send", "Ssend", "Bsend", "Rsend"), (("send", 1, "tag"),)),
    "Recv": (("recv", 1, "tag"),),
    "Sendrecv": (("recv", 4, "recvtag"), ("send", 1, "sendtag")),
    "Sendrecv_replace": (("recv", 3, "recvtag"), ("send", 1, "sendtag")),
}


class _Message:
    """One method that sends, receives or probes."""

    def __init__(self, op: str, halves: tuple[tuple[str, int, str], ...], blocking: bool) -> None:
        self.op = op
        self.halves = halves
        self.blocking = blocking

    def calls(self, invocation: Invocation) -> list[Call]:
        mpi, argument = communicators.mpi, invocation.argument
        # A class method of Message takes the communicator after its class.
        first = 2 if isinstance(argument(0, "self"), type) else 1
        group, ranks = communicators.lookup(argument(first - 1, "comm"))
        if group is None:
            return []
        path, calls = path_of(invocation.frame), []
        for needs, peer_at, tag_name in self.halves:
            sends = needs == "send"
            peer = argument(first + peer_at, "dest" if sends else "source", mpi.ANY_SOURCE)
            tag = argument(first + peer_at + 1, tag_name, 0 if sends else mpi.ANY_TAG)
            if not (hasattr(peer, "__index__") and hasattr(tag, "__index__")):
                return []  # MPI is about to refuse it.
            from_anyone = not sends and peer == mpi.ANY_SOURCE
            if from_anyone or 0 <= peer < len(ranks):
                peer = None if from_anyone else ranks[peer]
                tag = None if tag == mpi.ANY_TAG else int(tag)
                # It may be pickling, or copying into a buffer, rather than waiting.
                soft = sends and (self.op in ("send", "sendrecv") or "bs" in self.op.lower())
                calls.append(group.call(path, self.op, needs, peer, tag, self.blocking, soft))
        return calls

    def wait(self, invocation: Invocation) -> Steps:
        if calls := self.calls(invocation):
            yield from _waits.blocked(*[call.submit() for call in calls])
            if isinstance(invocation.error, Exception):
                _ending.raised_by_framework(invocation.error)
                calls[0].group.mark_inexact()

    def poll(self, invocation: Invocation) -> Steps:
        yield
        if invocation.result is not None:
            for call in self.calls(invocation):
                call.submit()


def install(mpi: Any) -> None:
    for family, halves in _HALVES.items():
        lower = family.lower()
        for op in (family, lower):
            wrap_method(mpi.Comm, op, _Message(op, halves, True).wait)
        for op in (f"I{lower}", f"i{lower}", f"{family}_init"):
            requests.wrap_start(mpi.Comm, op, _Message(op, halves, False).calls)
    for op in ("Probe", "probe"):
        wrap_method(mpi.Comm, op, _Message(op, (("probe", 0, "tag"),), True).wait)
    for op in ("Mprobe", "mprobe", "Improbe", "improbe"):
        message = _Message(op, (("recv", 0, "tag"),), True)
        interceptor = message.poll if op[0] in "Ii" else message.wait
        wrap_method(mpi.Comm, op, interceptor)
        wrap_method(mpi.Message, op.replace("Mp", "P").replace("mp", "p"), interceptor)
