"""Reads /proc. A process can go at any moment, so a failed read gives an empty answer."""

import os
import re
import threading
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from stallwatch_agent.process.guard import log_error

TICKS = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
_READ_TIMEOUT_S = 1.0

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


def _attempt(reading: Callable[[str], T], path: str, otherwise: T) -> T:
    try:
        return reading(path)
    except (FileNotFoundError, ProcessLookupError):
        pass  # The process has gone.
    except (OSError, OverflowError) as error:
        log_error(__name__, f"reading {re.sub('[0-9]+', 'N', path)}", error)
    return otherwise


def _read_text(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return file.readall().decode(errors="replace")


def read(path: str) -> str:
    return _attempt(_read_text, path, "")


def link(path: str) -> str:
    return _attempt(os.readlink, path, "")


def numbered(folder: str) -> list[int]:
    return sorted(int(name) for name in _attempt(os.listdir, folder, [""]) if name.isdigit())


def task(pid: int, tid: int) -> str:
    return f"/proc/{pid}/task/{tid}"


def fields(path: str) -> dict[str, str]:
    """Parse a file of ``name: value`` lines."""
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
    """Return the seconds that a thread has run, and has been ready with no core free."""
    values = read(f"{task(pid, tid)}/schedstat").split()
    if len(values) >= 2 and values[0] != "0":
        return int(values[0]) / 1e9, int(values[1]) / 1e9
    coarse = stat(pid, tid)
    return (coarse.cpu_s if coarse else 0.0), 0.0


def crowding() -> float:
    """Return how many threads want each core just now; at least 1."""
    runnable = read("/proc/loadavg").partition("/")[0].split()[-1:]
    return max(1.0, int(runnable[0]) / (os.cpu_count() or 1)) if runnable else 1.0


def transferred(folder: str) -> tuple[int, int]:
    """Return the bytes read and written by one thread, or a process and its reaped children."""
    counters = fields(f"{folder}/io")
    # Mapped files show only in the second of each pair.
    return (
        max(int(counters.get("rchar", 0)), int(counters.get("read_bytes", 0))),
        int(counters.get("wchar", 0)),
    )


_stuck: dict[int, threading.Thread] = {}


def with_timeout(pid: int, reading: Callable[[], T], otherwise: T) -> T:
    """Make a read that needs the process's memory, which a dead file server can lock for ever."""
    earlier = _stuck.get(pid)
    if earlier is not None and earlier.is_alive():
        return otherwise
    _stuck.pop(pid, None)
    answer = [otherwise]
    reader = threading.Thread(target=lambda: answer.append(reading()), daemon=True)
    reader.start()
    reader.join(_READ_TIMEOUT_S)
    if reader.is_alive():
        _stuck[pid] = reader
    return answer[-1]


def read_mapped(pid: int, name: str) -> str:
    """Read ``cmdline``, ``environ`` or ``maps``, giving up if the process's memory is locked."""
    return with_timeout(pid, lambda: read(f"/proc/{pid}/{name}"), "")


def peek(pid: int, address: int, size: int) -> bytes:
    def reading(path: str) -> bytes:
        with open(path, "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)

    return with_timeout(pid, lambda: _attempt(reading, f"/proc/{pid}/mem", b""), b"")
