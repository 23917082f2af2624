"""The helper process. It prints a snapshot every second, and ends when its input is closed.

The thread that prints makes no call of NVML, so it can tell of one that does not return.
"""

import contextlib
import ctypes
import itertools
import os
import signal
import sys
import threading
import time

import msgspec
import pynvml

from stallwatch_agent.nvml.device import Device
from stallwatch_agent.nvml.helper import SNAPSHOT_S, Snapshot
from stallwatch_agent.wire.hardware import Driver

_ROUND_S = 2.0
_WEAR_EVERY = 5
_EVENT_AWAITED_MS = 5000


def _address(handle: ctypes.c_void_p) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


class _Reader:
    def __init__(self) -> None:
        self.devices: list[Device] = []
        self.failure = ""
        self.is_ready = False
        self.news = threading.Event()
        self.question: tuple[int, str] | None = (0, "")
        """What the driver is being asked, by a number that changes, and about which GPU."""

    def run(self) -> None:
        try:
            pynvml.nvmlInit()
            for index in range(pynvml.nvmlDeviceGetCount()):
                self.question = -index, ""
                with contextlib.suppress(pynvml.NVMLError):  # It may be another job's.
                    self.devices.append(Device(index, pynvml.nvmlDeviceGetHandleByIndex(index)))
            self._listen()
            for turn in itertools.count():
                self._read(turn)
                time.sleep(_ROUND_S)
        except Exception as error:
            self.failure, self.question = f"NVML says: {error}", None
            self.news.set()

    def _read(self, turn: int) -> None:
        for device in self.devices:
            self.question = turn, device.uuid
            device.read()
            device.read_processes()
            if turn % _WEAR_EVERY == 0:
                device.read_wear()
        self.question = None
        if not self.is_ready:
            self.is_ready = True
            self.news.set()

    def _listen(self) -> None:
        """Only the Xids that come after this are told."""
        with contextlib.suppress(pynvml.NVMLError):
            events = pynvml.nvmlEventSetCreate()
            for device in self.devices:
                with contextlib.suppress(pynvml.NVMLError):
                    xids = pynvml.nvmlEventTypeXidCriticalError
                    pynvml.nvmlDeviceRegisterEvents(device.handle, xids, events)
            threading.Thread(target=self._count_xids, args=(events,), daemon=True).start()

    def _count_xids(self, events: object) -> None:
        by_address = {_address(device.handle): device for device in self.devices}
        while True:
            try:
                event = pynvml.nvmlEventSetWait_v2(events, _EVENT_AWAITED_MS)
            except pynvml.NVMLError as error:
                if error.value != pynvml.NVML_ERROR_TIMEOUT:
                    time.sleep(1)
                continue
            if device := by_address.get(_address(event.device)):
                device.count("xid", min(event.eventData, 2**32))
                self.news.set()


def _end_with_the_input() -> None:
    os.read(0, 1)
    os._exit(0)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # A job may outlive the scheduler's warning.
        signal.signal(number, signal.SIG_IGN)
    reader = _Reader()
    for task in (_end_with_the_input, reader.run):
        threading.Thread(target=task, daemon=True).start()
    question, silent_s = None, 0.0
    while True:
        has_news = reader.news.wait(SNAPSHOT_S)
        reader.news.clear()
        before, question = question, reader.question
        # Counted in turns, so that a suspension of the whole job adds nothing.
        silent_s = (
            silent_s + SNAPSHOT_S * (not has_news) if question and question == before else 0.0
        )
        devices = list(reader.devices)
        snapshot = Snapshot(
            gpus=tuple(device.state() for device in devices),
            memory={device.uuid: device.memory_by_pid for device in devices},
            driver=Driver(silent_s, question[1]) if question and silent_s else None,
            is_ready=reader.is_ready,
            failure=reader.failure,
        )
        sys.stdout.buffer.write(msgspec.json.encode(snapshot) + b"\n")
        sys.stdout.buffer.flush()
        if snapshot.failure:
            os._exit(0)
        if has_news:
            time.sleep(0.1)  # Xids can come in storms.


main()
