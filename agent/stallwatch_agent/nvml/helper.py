"""Starts the helper process, and takes its snapshots without ever waiting for it."""

import ctypes
import os
import subprocess
import sys
import time

import msgspec

from stallwatch_agent.wire.base import Struct
from stallwatch_agent.wire.hardware import Driver, Gpu

SNAPSHOT_S = 1.0
DRIVER_ANSWERS_S = 20.0
"""A driver that nothing has kept loaded may take this long over its first answer."""


class Snapshot(Struct, frozen=True, kw_only=True):
    gpus: tuple[Gpu, ...] = ()
    memory: dict[str, dict[int, int]] = {}  # noqa: RUF012
    """By a GPU's UUID and a pid, which in a container may be the host's."""
    driver: Driver | None = None
    is_ready: bool = False
    """Each GPU has been read once."""
    failure: str = ""


def has_driver() -> bool:
    """Loading the library asks nothing of the driver yet."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True


class Helper:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-m", "stallwatch_agent.nvml"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )
        assert self._process.stdout
        self._output = self._process.stdout
        os.set_blocking(self._output.fileno(), False)
        self._unread = b""
        self._latest = Snapshot()

    def latest(self) -> Snapshot:
        while chunk := self._output.read(2**16):
            self._unread += chunk
        *lines, self._unread = self._unread.split(b"\n")
        if lines:
            self._latest = msgspec.json.decode(lines[-1], type=Snapshot)
        if chunk == b"" and not self._latest.failure:
            self._latest = msgspec.structs.replace(self._latest, failure="its helper has died")
        return self._latest

    def close(self) -> None:
        """It is not waited for, since inside the driver it may not be killable."""
        self._process.kill()


def look_once() -> Snapshot:
    """Wait until each GPU has been read, or until the driver is overdue."""
    helper = Helper()
    try:
        while not ((found := helper.latest()).is_ready or found.failure):
            if found.driver and found.driver.silent_s >= DRIVER_ANSWERS_S:
                break
            time.sleep(0.05)
        return found
    finally:
        helper.close()
