"""Reading /proc. A process can go at any moment, so a failed read is an empty answer."""

import os
import threading
from collections.abc import Callable
from typing import NamedTuple, TypeVar

TICKS = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
_PATIENCE_S = 1.0

T = TypeVar("T")


class Stat(NamedTuple):
    name: str
    state: str
    parent: int
    cpu_s: float
    reaped_cpu_s: float
    threads: int
    started: int
    memory: int
    wait_status: int | None


def read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall().decode(errors="replace")
    except OSError:
        return ""


def link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


def numbered(folder: str) -> list[int]:
    try:
        return sorted(int(name) for name in os.listdir(folder) if name.isdigit())
    except OSError:
        return []


def task(pid: int, tid: int) -> str:
    return f"/proc/{pid}/task/{tid}"


def fields(path: str) -> dict[str, str]:
    """A file of ``name: value`` lines."""
    pairs = (line.partition(":") for line in read(path).splitlines())
    return {name: value.strip() for name, _, value in pairs}


def stat(pid: int, tid: int | None = None) -> Stat | None:
    text = read(f"/proc/{pid}/stat" if tid is None else f"{task(pid, tid)}/stat")
    head, _, tail = text.rpartition(") ")
    values = tail.split()
    if len(values) < 22:
        return None
    return Stat(
        name=head.partition("(")[2],
        state=values[0],
        parent=int(values[1]),
        cpu_s=(int(values[11]) + int(values[12])) / TICKS,
        reaped_cpu_s=(int(values[13]) + int(values[14])) / TICKS,
        threads=int(values[17]),
        started=int(values[19]),
        memory=int(values[21]) * _PAGE,
        wait_status=int(values[49]) if len(values) > 49 else None,
    )


def scheduled(pid: int, tid: int) -> tuple[float, float]:
    """Seconds that a thread has run, and has been ready with no core free."""
    values = read(f"{task(pid, tid)}/schedstat").split()
    if len(values) >= 2 and values[0] != "0":
        return int(values[0]) / 1e9, int(values[1]) / 1e9
    coarse = stat(pid, tid)
    return (coarse.cpu_s if coarse else 0.0), 0.0


def crowding() -> float:
    """How many threads want each core just now; at least 1."""
    runnable = read("/proc/loadavg").partition("/")[0].split()[-1:]
    return max(1.0, int(runnable[0]) / (os.cpu_count() or 1)) if runnable else 1.0


def transferred(folder: str) -> tuple[int, int]:
    """Bytes read and written by a process with its reaped children, or by one thread."""
    counters = fields(f"{folder}/io")
    # Mapped files show only in the second of each pair.
    return (
        max(int(counters.get("rchar", 0)), int(counters.get("read_bytes", 0))),
        int(counters.get("wchar", 0)),
    )


_stuck: dict[int, threading.Thread] = {}


def patiently(pid: int, reading: Callable[[], T], otherwise: T) -> T:
    """Make a read that needs the process's memory, which a dead file server can lock for ever."""
    earlier = _stuck.get(pid)
    if earlier is not None and earlier.is_alive():
        return otherwise
    _stuck.pop(pid, None)
    answer = [otherwise]
    reader = threading.Thread(target=lambda: answer.append(reading()), daemon=True)
    reader.start()
    reader.join(_PATIENCE_S)
    if reader.is_alive():
        _stuck[pid] = reader
    return answer[-1]


def read_mapped(pid: int, name: str) -> str:
    """``cmdline``, ``environ`` or ``maps``."""
    return patiently(pid, lambda: read(f"/proc/{pid}/{name}"), "")


def peek(pid: int, address: int, size: int) -> bytes:
    def reading() -> bytes:
        try:
            with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
                return os.pread(memory.fileno(), size, address)
        except (OSError, OverflowError):
            return b""

    return patiently(pid, reading, b"")
