"""Asks NCCL's RAS subsystem which ranks do not answer, have an error or are still joining."""

import contextlib
import socket
import time
from collections.abc import Collection, Iterator
from ipaddress import ip_address

import msgspec

from stallwatch_agent.wire.base import MAX_RANKS, clip
from stallwatch_agent.wire.nccl import RasRank

_REQUEST = b"TIMEOUT 2\nSET FORMAT json\nVERBOSE STATUS\n"
_FIRST_BYTE_TAKES_S, _ANSWER_TAKES_S = 1.0, 15.0
_TRIES = 4
_LONGEST_ANSWER = 64 * 2**20
_MOST_RANKS = 64
_IN_PROGRESS = 7
_GRAVEST_FIRST = ("dead", "silent", "joining", "failed")


class NoAnswer(Exception):
    pass


class _Status(msgspec.Struct):
    init_state: int = 0
    async_error: int = 0
    finalize_called: bool = False
    abort_flag: bool = False
    unresponsive: bool = False
    considered_dead: bool = False


class _Rank(msgspec.Struct):
    rank: int
    host: str = ""
    pid: int = -1
    status: _Status = msgspec.field(default_factory=_Status)


class _Communicator(msgspec.Struct):
    size: int
    ranks: list[_Rank] = []
    missing_ranks: list[_Rank] = []


class _Answer(msgspec.Struct):
    communicators: list[_Communicator]


def _connect(address: str) -> socket.socket:
    """All of the node's ranks listen there, so a connection may land on one that is stopped."""
    host, _, port = address.rpartition(":")
    parsed = ip_address("127.0.0.1" if host == "localhost" else host.strip("[]"))
    if not (parsed.is_loopback or parsed.is_unspecified):
        raise NoAnswer("RAS is asked only on loopback")
    for _try in range(_TRIES):
        with contextlib.ExitStack() as stack, contextlib.suppress(TimeoutError):
            connection = socket.create_connection(
                (host.strip("[]"), int(port)), _FIRST_BYTE_TAKES_S
            )
            stack.enter_context(connection).sendall(_REQUEST)
            connection.recv(1, socket.MSG_PEEK)
            stack.pop_all()
            return connection
    raise NoAnswer(f"RAS does not answer at {address}")


def _fetch(address: str) -> bytes:
    answer, until = bytearray(), time.monotonic() + _ANSWER_TAKES_S
    with _connect(address) as connection:
        connection.settimeout(_ANSWER_TAKES_S)
        while chunk := connection.recv(2**16):
            answer += chunk
            if b"ERROR" in answer[:16]:
                raise NoAnswer("RAS answers in JSON only from NCCL 2.28.7")
            if len(answer) > _LONGEST_ANSWER or time.monotonic() > until:
                raise NoAnswer("the answer of RAS is too long")
    return bytes(answer[answer.find(b"{") :])


def _troubled(communicator: _Communicator) -> Iterator[RasRank]:
    for each in (*communicator.missing_ranks, *communicator.ranks):
        status = each.status
        is_leaving = status.finalize_called or status.abort_flag
        states = {
            "dead": status.considered_dead,
            "silent": status.unresponsive,
            "joining": status.init_state != 0 and not is_leaving,
            "failed": status.async_error not in (0, _IN_PROGRESS),
        }
        state = next((name for name, holds in states.items() if holds), None)
        if state and 0 <= each.rank < communicator.size <= MAX_RANKS:
            pid = min(max(each.pid, 0), 2**32)
            yield RasRank(state, each.rank, communicator.size, clip(each.host), pid)


def ask(address: str, own_pids: Collection[int]) -> tuple[RasRank, ...]:
    try:
        answer = msgspec.json.decode(_fetch(address), type=_Answer)
    except (OSError, ValueError, msgspec.DecodeError, OverflowError, RecursionError) as error:
        raise NoAnswer(f"RAS does not answer at {address}: {error}") from None
    communicators = sorted(answer.communicators, key=lambda each: -each.size)
    if not any(rank.pid in own_pids for each in communicators for rank in each.ranks):
        raise NoAnswer(f"the RAS at {address} is that of another job")
    found: dict[tuple[str, int], RasRank] = {}
    for rank in (rank for each in communicators for rank in _troubled(each)):
        found.setdefault((rank.address, rank.pid), rank)
    gravest = sorted(found.values(), key=lambda each: _GRAVEST_FIRST.index(each.state))
    return tuple(gravest[:_MOST_RANKS])
