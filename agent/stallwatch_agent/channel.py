"""The channel between a ``run`` and its sidecar: a file with one slot for each side's state.

It lies in the job's private folder. Each side overwrites its own slot and reads the other's, so
neither ever waits for the other, and a new sidecar finds all that was said to the one before.
"""

import os
import time
import zlib
from typing import TypeVar

import msgspec

from stallwatch_agent.wire.base import Count, Name, RankNumber, Seconds, Struct, WorldSize
from stallwatch_agent.wire.log_file import swallowing
from stallwatch_agent.wire.report import Status

SUFFIX = ".channel"
_SLOT_BYTES = 4096


class RunState(Struct, frozen=True, kw_only=True):
    """What ``run`` says of itself and of the command that it started."""

    run_pid: Count = 0
    namespace: Count | None = None
    launch: Name = ""
    launched_as: tuple[RankNumber, WorldSize] | None = None
    whole_job: bool = True
    pid: Count = 0
    """The command's, once it has been started."""
    is_remote: bool = False
    """It starts ranks on other nodes, so its own idleness says nothing of the job."""
    output_steps: Count | None = None
    """Counted by ``--progress``."""
    cancelled_ns: Count | None = None
    may_be_ended: bool = False
    """The evidence is saved, so the sidecar's signals may come."""
    status: Status | None = None
    patience_s: Seconds = 3.0
    """How long ``run`` will wait for the last report to be delivered."""


class SidecarState(Struct, frozen=True, kw_only=True):
    alerted_ns: Count = 0
    """When it last could not tell that all is well. ``run`` then asks the server often."""
    action: Name = ""
    """The server's order to end the job."""
    status: Status = 0
    """What ``run`` then exits with."""


State = TypeVar("State", RunState, SidecarState)


class Channel:
    def __init__(self, path: str, flags: int = 0) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK | flags, 0o600)

    @classmethod
    def create(cls, folder: str) -> "Channel":
        """Make one, and reserve its room, since the file system may fill up later."""
        name = f"{os.getpid()}-{time.monotonic_ns()}{SUFFIX}"
        channel = cls(os.path.join(folder, name), os.O_CREAT | os.O_EXCL)
        os.posix_fallocate(channel._descriptor, 0, 2 * _SLOT_BYTES)
        return channel

    def write(self, state: State) -> None:
        with swallowing(OSError, "cannot write to the channel"):
            os.pwrite(self._descriptor, _line(msgspec.json.encode(state)), _offset(state))

    def read(self, earlier: State) -> State:
        """Return the latest state, or ``earlier`` while its slot is empty or half written."""
        slot = os.pread(self._descriptor, _SLOT_BYTES, _offset(earlier))
        body = slot.partition(b" ")[2].partition(b"\n")[0]
        if slot.startswith(_line(body)):
            with swallowing(ValueError, "the channel holds a state that makes no sense"):
                return msgspec.json.decode(body, type=type(earlier))
        return earlier

    def is_deleted(self) -> bool:
        return os.fstat(self._descriptor).st_nlink == 0

    def close(self) -> None:
        os.close(self._descriptor)


def _offset(state: Struct) -> int:
    return 0 if isinstance(state, RunState) else _SLOT_BYTES


def _line(body: bytes) -> bytes:
    return b"%d %s\n" % (zlib.crc32(body), body)
