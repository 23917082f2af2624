"""Reads the dumps of PyTorch's Flight Recorder: each rank's latest collectives, with frames."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from stallwatch_agent.logs.dump_files import DamagedDump, decode, find_dumps
from stallwatch_agent.logs.frames import MAX_DEPTH, frame_at
from stallwatch_agent.logs.lines import RANK
from stallwatch_agent.wire.base import clip
from stallwatch_agent.wire.dumps import Dump, DumpReport, GroupHistory, Operation, Position
from stallwatch_agent.wire.process import Frame

_EQUAL_SIZES = re.compile(r"_?(all_reduce|broadcast|reduce(_scatter)?|(all_)?gather)(_base)?")
_MESSAGE = re.compile(rf"(send|recv) {RANK}(?:->|<-)({RANK})")
_NOTES_KEPT = 4
_Number = Annotated[int, Meta(ge=-1, le=(1 << 63) - 1)]


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: _Number


class _Entry(msgspec.Struct):
    profiling_name: str
    process_group: tuple[str, str] = ("0", "")
    pg_id: _Number = 0
    record_id: _Number = 0
    collective_seq_id: _Number | None = None
    seq_id: _Number = 0
    """Its name before PyTorch 2.4."""
    is_p2p: bool = False
    input_sizes: Any = None
    input_dtypes: Any = None
    """These and the frames are converted in part, since a pickle may repeat a long list."""
    state: str = ""
    retired: bool = False
    frames: Any = ()


class _Config(msgspec.Struct):
    desc: str = ""
    ranks: str | list[int] = ""


class _Status(msgspec.Struct):
    last_enqueued_collective: _Number = -1


class _File(msgspec.Struct):
    version: str
    entries: list[_Entry] = []
    pg_config: dict[str, _Config] = {}
    pg_status: dict[str, _Status] = {}


def read_dumps(folder: Path) -> DumpReport | None:
    """Return ``None`` if the folder holds no dump."""
    files, reader = find_dumps(folder), _DumpReader()
    dumps, damaged = [], {}
    for rank, path in sorted(files.items()):
        try:
            dumps.append(reader.read(rank, msgspec.convert(decode(path), _File, strict=False)))
        except DamagedDump as error:
            damaged[rank] = f"What rank {rank} did: {clip(path.name)} {error}."
        except msgspec.ValidationError:
            damaged[rank] = f"What rank {rank} did: {clip(path.name)} is in no known format."
    notes = tuple(damaged.values())[:_NOTES_KEPT]
    return DumpReport(dumps=tuple(dumps), unreadable=tuple(damaged), notes=notes) if files else None


class _DumpReader:
    """Shares what repeats, so that a thousand dumps take little more room than one."""

    def __init__(self) -> None:
        self._operations: dict[tuple[object, ...], Operation] = {}
        self._stacks: dict[tuple[Frame, ...], tuple[Frame, ...]] = {}
        self._members: dict[str, tuple[int, ...]] = {}

    def read(self, rank: int, file: _File) -> Dump:
        groups = {name: self._group(each) for name, each in file.pg_config.items() if name}
        stacks: dict[tuple[int, ...], tuple[Frame, ...]] = {}
        position = None
        for entry in file.entries:
            name, description = entry.process_group
            if name not in groups:
                groups[name] = self._group(_Config(description))
            operation = self._operation(entry, self._stack(entry.frames, stacks))
            number = entry.seq_id if entry.collective_seq_id is None else entry.collective_seq_id
            if not entry.is_p2p and operation.peer is None:
                groups[name].collectives[number] = operation
            if position is None or position.state != "pending":
                position = Position(
                    group=name, sequence=number, operation=operation, state=_state(entry)
                )
        groups = {n: replace(g, last=max(g.collectives, default=0)) for n, g in groups.items()}
        if status := file.pg_status.get("0"):
            default = groups.get("0") or self._group(_Config("default_pg"))
            last = default.last or max(status.last_enqueued_collective, 0)
            groups["0"] = replace(default, last=last)
        is_whole = bool(file.entries) and file.entries[-1].record_id == len(file.entries) - 1
        return Dump(rank=rank, groups=groups, position=position, is_whole=is_whole)

    def _group(self, config: _Config) -> GroupHistory:
        text = str(config.ranks)
        if text not in self._members:
            self._members[text] = tuple(map(int, re.findall(rf"\b{RANK}\b", text)))
        return GroupHistory(
            description=clip(config.desc), members=self._members[text], collectives={}
        )

    def _stack(
        self, frames: object, known: dict[tuple[int, ...], tuple[Frame, ...]]
    ) -> tuple[Frame, ...]:
        """A pickle holds each distinct frame once, so equal stacks have equal ids."""
        innermost = frames[:MAX_DEPTH] if isinstance(frames, list) else []
        key = tuple(map(id, innermost))
        if key not in known:
            stack = tuple(
                frame_at(frame.filename, frame.line, frame.name)
                for frame in msgspec.convert(innermost, list[_Frame])
                if frame.filename.endswith((".py", ">"))  # C++ frames, if asked for, are not.
            )
            known[key] = self._stacks.setdefault(stack, stack)
        return known[key]

    def _operation(self, entry: _Entry, stack: tuple[Frame, ...]) -> Operation:
        name = clip(entry.profiling_name).rpartition(":")[2]
        shape = dtype = peer = None
        if message := _MESSAGE.fullmatch(name):
            name, peer = message[1], int(message[2])
        elif _EQUAL_SIZES.fullmatch(name):
            shape, dtype = _first(entry.input_sizes, list[_Number]), _first(entry.input_dtypes, str)
        key = name, shape, dtype, peer, id(stack)
        if key not in self._operations:
            self._operations[key] = Operation(
                name=name, shape=shape, dtype=dtype, stack=stack, peer=peer
            )
        return self._operations[key]


def _first(values: object, kind: Any) -> str | None:
    if not isinstance(values, list) or not values:
        return None
    first = values[0][:64] if isinstance(values[0], list) else values[0]
    return clip(str(msgspec.convert(first, kind)))


def _state(entry: _Entry) -> Literal["pending", "completed", "ended"]:
    if entry.state == "completed":
        return "completed"
    return "ended" if entry.retired and entry.profiling_name.startswith("gloo:") else "pending"
