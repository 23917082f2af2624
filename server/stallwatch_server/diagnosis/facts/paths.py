"""Call paths: where two of them fork, and the loops and conditions that lie on each."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, cast

from stallwatch_agent.wire.ledger import Block, Jump, Line, Site
from stallwatch_server.diagnosis import profiles

Path = tuple[Line, ...]
"""Outermost frame first."""
PathKey = tuple[tuple[str, int, str], ...]
"""A path without its source, which a node may have failed to read."""


class Construct(NamedTuple):
    """A loop or a condition in one frame of a path."""

    depth: int
    frame: Line
    block: Block
    jump: Jump | None = None
    """What the condition does, where it does not hold the frame's line but leads past it."""

    @property
    def where(self) -> str:
        return f"{self.frame.file}:{self.block.line}"

    @property
    def text(self) -> str:
        """``if rank != 0: return``"""
        heading = self.block.text + (" ... else:" if self.block.kind == "else" else "")
        return f"{heading} {self.jump.kind}" if self.jump else heading if self.block.text else ""

    @property
    def is_continue(self) -> bool:
        return self.jump is not None and self.jump.kind == "continue"

    @property
    def names_rank(self) -> bool:
        return profiles.shows("names_rank", self.block.text)

    @property
    def is_routine(self) -> bool:
        """It reads as a test of a counter, a setting or the data's end, which explains little."""
        return not self.names_rank and profiles.shows("routine_condition", self.block.text)

    def holds(self, frame: Line) -> bool:
        """Tell whether that frame's line is in this block, or beyond this jump."""
        if not same_function(frame, self.frame):
            return False
        if self.jump:
            return any(each.jump == self.jump for each in skipping_jumps(0, frame))
        return self.block in frame.blocks


def where(frame: Line) -> str:
    return f"{frame.file}:{frame.number}"


def key_of(path: Path) -> PathKey:
    return tuple((frame.file, frame.number, frame.function) for frame in path)


def same_function(one: Line, other: Line) -> bool:
    return (one.file, one.function) == (other.file, other.function)


def path_from(site: Site) -> Path:
    """Make what path there is of a call that is known by the user's lines alone."""
    frames: list[Line] = []
    blocks: list[Block] = []
    for step in (*site.path, f"call {site.where}") if site.where else ():
        kind, _, place = step.partition(" ")
        file, _, digits = place.rpartition(":")
        number = int(digits) if digits.isdecimal() and len(digits) < 10 else 0
        if kind == "call":
            frames.append(Line(file, number, user=True, blocks=tuple(blocks)))
            blocks = []
        elif kind in ("for", "if", "else"):
            blocks.append(Block(cast(Literal["for", "if", "else"], kind), number))
    return tuple(frames)


def fork_depth(one: Path, other: Path) -> int:
    """Count the frames in which both are at the same line."""
    pairs = enumerate(zip(key_of(one), key_of(other), strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


def shared_frames(path: Path, other: Path) -> Path:
    """List the frames that both are in. In the last they may be at different lines."""
    depth = fork_depth(path, other)
    is_shared = depth < min(len(path), len(other)) and same_function(path[depth], other[depth])
    return path[: depth + is_shared]


def constructs(path: Path) -> Iterator[Construct]:
    for depth, frame in enumerate(path):
        yield from (Construct(depth, frame, block) for block in frame.blocks)


def is_within(path: Path, construct: Construct, of: Path) -> bool:
    """Tell whether a path leads into a construct of the path ``of``."""
    depth = construct.depth
    return depth < len(path) and fork_depth(path, of) >= depth and construct.holds(path[depth])


def own_constructs(path: Path, other: Path) -> list[Construct]:
    """List the blocks around a path that the other is not in, outermost first."""
    depth = fork_depth(path, other)
    beyond = (each for each in constructs(path) if each.depth >= depth)
    return [each for each in beyond if not is_within(other, each, path)]


def skipping_jumps(depth: int, frame: Line) -> list[Construct]:
    """List the jumps that lead past a frame's line. One after an error may also follow it."""
    return [
        Construct(depth, frame, jump.guard, jump)
        for jump in frame.jumps
        if jump.kind != "break"
        and (jump.line < frame.number or jump.guard.text.startswith("except"))
    ]


def own_conditions(path: Path, other: Path) -> list[Construct]:
    """List what may have kept the other from this path: branches, and jumps that come earlier."""
    found = [each for each in own_constructs(path, other) if each.block.kind != "for"]
    shared = len(shared_frames(path, other))
    for depth in range(fork_depth(path, other), len(path)):
        skips = skipping_jumps(depth, path[depth])
        found += (each for each in skips if depth >= shared or each.is_continue)
    return found


def thread_of(path: Path) -> PathKey:
    """Return the frames up to the start of a path's thread, which are none in the main one."""
    starts = (
        depth + 1
        for depth, frame in enumerate(path)
        if frame.file.endswith("threading.py") and frame.function.endswith("_bootstrap")
    )
    return key_of(path[: max(starts, default=0)])


def activities(path: Path) -> list[profiles.Activity]:
    """List what libraries are doing on a path, outermost first."""
    found = (profiles.activity(f.file, f.function.rpartition(".")[2]) for f in path if not f.user)
    return [activity for activity in found if activity]


def activity_of(frames: Path, other: Path) -> profiles.Activity | None:
    """Return what a library does on this path and not on the other, as its user asked for it."""
    own = activities(frames[len(shared_frames(frames, other)) :])
    return next((each for each in own if each.skipped), own[0] if own else None)


def libraries(*paths: Path) -> list[str]:
    return [frame.file for path in paths for frame in path if not frame.user]
