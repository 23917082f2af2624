"""Reads one GPU through NVML. A call that fails costs only its own figure."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from stallwatch_agent.wire.base import clip
from stallwatch_agent.wire.hardware import Gpu, GpuError

_THROTTLING = 0x8 | 0x20 | 0x40 | 0x80
_ROUNDS_KEPT = 15
_RECOVERY_ACTION = 230
_LINK_ERRORS = (161, 162, 163, 215)
_MOST_LINKS, _MOST_ERRORS = 36, 64
_VALUES = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
_FAILURES = {pynvml.NVML_ERROR_GPU_IS_LOST: "lost", pynvml.NVML_ERROR_RESET_REQUIRED: "needs_reset"}


class _Noted(NamedTuple):
    times: int
    at: float
    was_there: bool


class Device:
    def __init__(self, index: int, handle: Any) -> None:
        self.handle = handle
        self.memory_by_pid: dict[int, int] = {}
        self._index = index
        self._errors: dict[tuple[str, int], _Noted] = {}
        self._totals: dict[object, int] = {}
        self._is_new = True
        self._reasons: deque[int] = deque(maxlen=_ROUNDS_KEPT)
        self._celsius: int | None = None
        self._utilization: float | None = None
        self._idle_since: float | None = None
        self._read_at = 0.0
        self.uuid = clip(self._ask(pynvml.nvmlDeviceGetUUID) or f"GPU-{index}")
        pci = self._ask(pynvml.nvmlDeviceGetPciInfo)
        self._bus = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" if pci else ""
        self._links = [link for link in range(_MOST_LINKS) if self._link_state(link)]

    def _ask(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return function(self.handle, *arguments)
        except pynvml.NVMLError as error:
            if error.value in _FAILURES:
                self._hold(_FAILURES[error.value])
            return None

    def _link_state(self, link: int) -> int | None:
        state: int | None = self._ask(pynvml.nvmlDeviceGetNvLinkState, link)
        return state

    def _fields(self, keys: list[tuple[int, int]]) -> dict[tuple[int, int], int]:
        values = keys and self._ask(pynvml.nvmlDeviceGetFieldValues, keys)
        return {
            key: max(int(getattr(each.value, _VALUES[each.valueType])), 0)
            for key, each in zip(keys, values or (), strict=False)
            if each.nvmlReturn == pynvml.NVML_SUCCESS and each.valueType < len(_VALUES)
        }

    def _hold(self, kind: str, code: int = 0, holds: bool = True) -> None:
        if holds:
            self._errors.setdefault((kind, code), _Noted(1, time.monotonic(), self._is_new))
        else:
            self._errors.pop((kind, code), None)

    def count(self, kind: str, code: int = 0, times: int = 1) -> None:
        before = self._errors.get((kind, code))
        self._errors[kind, code] = _Noted(
            times + (before.times if before and not before.was_there else 0),
            time.monotonic(),
            False,
        )

    def _follow(self, kind: str, counter: object, total: int) -> None:
        before, self._totals[counter] = self._totals.get(counter, total), total
        if total > before:
            self.count(kind, times=total - before)

    def read(self) -> None:
        """Read what changes from moment to moment."""
        reasons = self._ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
        if reasons is None:  # Its name in drivers before 535.
            reasons = self._ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        if reasons is not None:
            self._reasons.append(reasons & _THROTTLING)
        self._celsius = self._ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU)
        rates = self._ask(pynvml.nvmlDeviceGetUtilizationRates)
        self._utilization = min(rates.gpu / 100, 1.0) if rates else None
        self._read_at = time.monotonic()
        self._idle_since = (self._idle_since or self._read_at) if self._utilization == 0 else None
        for action in self._fields([(_RECOVERY_ACTION, 0)]).values():
            for kind, code in list(self._errors):
                if kind == "advice" and code != action:
                    self._hold(kind, code, holds=False)
            self._hold("advice", action, holds=action > 0)

    def read_processes(self) -> None:
        if (processes := self._ask(pynvml.nvmlDeviceGetComputeRunningProcesses)) is not None:
            self.memory_by_pid = {each.pid: each.usedGpuMemory or 0 for each in processes}

    def read_wear(self) -> None:
        """Read its memory's and its links' errors, which takes many calls."""
        uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        if (total := self._ask(pynvml.nvmlDeviceGetTotalEccErrors, *uncorrected)) is not None:
            if total and self._is_new:
                self._hold("memory")
            self._follow("memory", "memory", total)
        if rows := self._ask(pynvml.nvmlDeviceGetRemappedRows):
            self._hold("remap_pending", holds=bool(rows[2]))
            self._hold("remap_failed", holds=bool(rows[3]))
        for link in self._links:
            if (state := self._link_state(link)) is not None:
                self._hold("link_down", link, holds=not state)
        keys = [(field, link) for field in _LINK_ERRORS for link in self._links]
        for key, total in self._fields(keys).items():
            self._follow("link_errors", key, total)
        self._is_new = False

    def state(self) -> Gpu:
        now, reasons = time.monotonic(), list(self._reasons)
        errors = (
            GpuError(kind, code, min(noted.times, 2**62), round(now - noted.at, 1), noted.was_there)
            for (kind, code), noted in list(self._errors.items())[:_MOST_ERRORS]
        )
        return Gpu(
            index=self._index,
            uuid=self.uuid,
            bus=self._bus,
            errors=tuple(errors),
            celsius=self._celsius,
            utilization=self._utilization,
            idle_s=round(max(self._read_at - (self._idle_since or self._read_at), 0), 1),
            throttled=round(sum(map(bool, reasons)) / _ROUNDS_KEPT, 2) if reasons else None,
            throttled_by=max(reasons, default=0),
        )
