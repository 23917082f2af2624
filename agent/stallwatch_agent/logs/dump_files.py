"""Finds Flight Recorder's files in a folder, and decodes them without running anything in them."""

import json
import pickle
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import NoReturn

from stallwatch_agent.errors import UserError
from stallwatch_agent.wire.base import MAX_RANKS

LARGEST_DUMP = 1 << 28

_NUMBERED = re.compile(r"(.*?)(?<!\d)(\d{1,6})(?:\.(?:json|pkl|pickle|dump|trace|bin))?", re.I)
_PICKLED_DICT = re.compile(rb"\x80[\x02-\x05](?:\x95.{8})?\}", re.DOTALL)
_JSON_OBJECT = re.compile(rb'\W{0,4}\s*\{\s*"')
_OWN_KEY = re.compile(rb"pg_config|pg_status|profiling_name|seq_id|\0entries")
_MEMORY_PER_BYTE = 64


class DamagedDump(Exception):
    """The text follows the file's name."""


def is_dump(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(4096)
    is_mapping = _PICKLED_DICT.match(start) or _JSON_OBJECT.match(
        start := start.replace(b"\0", b"")
    )
    return bool(is_mapping and _OWN_KEY.search(start))


def find_dumps(folder: Path) -> dict[int, Path]:
    """Map ranks to files, by the number that ends a name. Nodes may have a subfolder each."""
    for pattern in ("*", "*/*"):
        named = ((p, _NUMBERED.fullmatch(p.name)) for p in sorted(folder.glob(pattern)))
        numbered = [
            (path, name[1], int(name[2]))
            for path, name in named
            if name and int(name[2]) < MAX_RANKS and path.is_file() and path.name[0] != "."
        ]
        # A rank that was killed while it wrote leaves a file with its fellows' prefix.
        if prefixes := {prefix for path, prefix, _ in numbered if is_dump(path)}:
            return _one_for_each_rank([each for each in numbered if each[1] in prefixes], folder)
    return {}


def _one_for_each_rank(files: list[tuple[Path, str, int]], folder: Path) -> dict[int, Path]:
    found: dict[int, Path] = {}
    # Of a dump in both formats, only the pickle has frames.
    for path, _, rank in sorted(files, key=lambda file: file[0].suffix.lower() == ".json"):
        known = found.setdefault(rank, path)
        if known.with_suffix("") != path.with_suffix("") and known != path.with_suffix(""):
            first, second = known.relative_to(folder), path.relative_to(folder)
            raise UserError(
                f"rank {rank} has two dumps, {str(first)!r} and {str(second)!r}. Put the dumps "
                "of one hang in a folder of their own."
            )
    return found


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise DamagedDump("refers to Python code, which no dump does")


def decode(path: Path) -> object:
    if path.stat().st_size > LARGEST_DUMP:
        raise DamagedDump(f"is larger than {LARGEST_DUMP >> 20} MiB")
    data = path.read_bytes()
    try:
        if not data.startswith(b"\x80"):
            return json.loads(data)
        with _memory_limit(_MEMORY_PER_BYTE * len(data) + (1 << 26)):
            return _PlainUnpickler(BytesIO(data)).load()
    except DamagedDump:
        raise
    except Exception:  # A damaged pickle can raise nearly anything.
        raise DamagedDump("is cut off or damaged") from None


@contextmanager
def _memory_limit(more: int) -> Iterator[None]:
    """One wrong byte in a pickle can make the unpickler fill gigabytes."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + more
    if before[0] == resource.RLIM_INFINITY or limit < before[0]:
        resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
