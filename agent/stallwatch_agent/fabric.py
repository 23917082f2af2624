"""Follows the ports of InfiniBand and RoCE adapters, as the kernel shows them in sysfs."""

import errno
import time
from pathlib import Path

from stallwatch_agent.wire.base import clip
from stallwatch_agent.wire.hardware import Port, Tally

ROOT = Path("/sys/class/infiniband")

_ACTIVE, _ACTIVE_DEFER, _LINK_UP = 4, 5, 5
_COUNTERS = {
    "flaps": ("counters/link_downed",),
    "errors": ("counters/link_error_recovery", "counters/symbol_error", "counters/port_rcv_errors"),
    "retries": (
        "counters/port_xmit_discards",
        "hw_counters/local_ack_timeout_err",
        "hw_counters/packet_seq_err",
    ),
    "data": ("counters/port_xmit_data", "counters/port_rcv_data"),
}
_BYTES_PER_UNIT = 4
_SHORTEST_WINDOW_S = 0.9


class PortReader:
    def __init__(self, folder: Path) -> None:
        self.name = clip(f"{folder.parent.parent.name}:{folder.name}")
        self.was_up = self._is_up = False
        self._folder = folder
        self._unsupported: set[str] = set()
        self._values: dict[str, int] = {}
        self._tallies: dict[str, tuple[int, float]] = {}
        self._window: tuple[float, int] | None = None
        self._bytes_per_s: int | None = None

    def _number(self, name: str) -> int | None:
        """Read a counter, or the number of a state such as ``4: ACTIVE``."""
        if name in self._unsupported:
            return None
        try:
            return int((self._folder / name).read_bytes().partition(b":")[0])
        except OSError as error:
            if error.errno == errno.EINVAL:  # Each try would put a line into the kernel's log.
                self._unsupported.add(name)
        except ValueError:
            pass
        return None

    def is_up(self) -> bool:
        """An adapter that has fallen off the bus has no files any more."""
        is_active = self._number("state") in (_ACTIVE, _ACTIVE_DEFER)
        return is_active and self._number("phys_state") in (_LINK_UP, None)

    def has_gone_down(self) -> bool:
        """Unlike one that was never cabled."""
        return not self.is_up() and bool(self._number(_COUNTERS["flaps"][0]))

    def _growth(self, name: str) -> int:
        if (value := self._number(name)) is None:
            return 0
        before, self._values[name] = self._values.get(name, value), value
        return max(value - before, 0)  # An operator may have reset it.

    def read(self) -> Port:
        now, was_up, self._is_up = time.monotonic(), self._is_up, self.is_up()
        self.was_up |= self._is_up
        for kind, names in _COUNTERS.items() if self.was_up else ():
            growth = sum(map(self._growth, names))
            if kind == "flaps" and not self._is_up:
                growth = int(was_up)  # Its counter may follow at once, later or never.
            if growth:
                self._tallies[kind] = self._tallies.get(kind, (0, now))[0] + growth, now
        units = self._tallies.get("data", (0, now))[0]
        since, before = self._window = self._window or (now, units)
        if now - since >= _SHORTEST_WINDOW_S and _COUNTERS["data"][0] in self._values:
            self._bytes_per_s = min(int(_BYTES_PER_UNIT * (units - before) / (now - since)), 2**62)
            self._window = now, units
        tallies = {
            kind: Tally(min(count, 2**62), round(now - at, 1))
            for kind, (count, at) in self._tallies.items()
        }
        return Port(
            name=self.name,
            is_down=not self._is_up,
            flaps=tallies.get("flaps"),
            errors=tallies.get("errors"),
            retries=tallies.get("retries"),
            bytes_per_s=self._bytes_per_s,
        )


def find_ports() -> list[PortReader]:
    return [PortReader(folder) for folder in sorted(ROOT.glob("*/ports/*"))]
