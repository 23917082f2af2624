"""Finds ranks that are out of a loop before the others, though not for lack of data."""

from dataclasses import dataclass
from itertools import dropwhile

from stallwatch_agent.wire.data import Loader, Pass
from stallwatch_server.diagnosis import profiles
from stallwatch_server.diagnosis.facts.loop_counts import has_ended, is_inside_loop_of, loader_like
from stallwatch_server.diagnosis.facts.parting import Parting
from stallwatch_server.diagnosis.facts.paths import (
    Construct,
    constructs,
    is_within,
    own_constructs,
    skipping_jumps,
)
from stallwatch_server.diagnosis.facts.rank_groups import RankGroup


@dataclass(frozen=True)
class EarlyExit:
    leaver: RankGroup
    stayer: RankGroup
    loop: Construct
    conditions: list[Construct]
    """Those of the loop by which it may have stopped, or skipped."""
    has_skipped: bool = False
    """It went through the whole loop, and left out some of its collectives."""
    loaders: tuple[Loader, Loader] | None = None
    """The leaver's and the stayer's. Without them, only the source suggests how it left."""
    cut: Pass | None = None
    """The pass that it broke off."""

    @property
    def is_inside_a_library_call(self) -> bool:
        """Tell whether a library's call leads to the loop, as to one over a model's layers."""
        outside = dropwhile(lambda frame: not frame.user, self.stayer.frames[: self.loop.depth])
        return any(not frame.user for frame in outside)


def _is_jobs_loop(each: Construct) -> bool:
    """A pool's loop over its tasks is none that ranks go through together."""
    return each.block.kind == "for" and not profiles.shows("runs_tasks", each.frame.file)


def left_loop(parting: Parting, stayer: RankGroup) -> Construct | None:
    """Return the outermost loop that both sides were in before, and that only this one is in."""
    leaver, previous = parting.other(stayer), parting.first.previous
    if stayer.call is None or parting.first.forgotten:
        return None
    loops = list(filter(_is_jobs_loop, own_constructs(stayer.frames, leaver.frames)))
    if not stayer.is_counted:
        return next((loop for loop in loops if f"left {loop.where}" in leaver.path), None)
    if previous is None:
        return loops[0] if loops and stayer.call.submitted > 1 else None
    return next((loop for loop in loops if is_within(previous, loop, stayer.frames)), None)


def is_branch_alone(parting: Parting) -> bool:
    """Tell whether the histories part at a branch, with no side out of the other's loop."""
    is_guarded = any(not guard.condition.is_routine for guard in parting.guards)
    has_left = any(left_loop(parting, side) for side in parting.sides)
    return bool(parting.first.place) and is_guarded and not has_left


def left_together(parting: Parting, loop: str | None) -> bool:
    """Tell whether both sides came out of the loop at that line, though one may be in it anew."""
    was_in_it = any(each.where == loop for each in constructs(parting.first.previous or ()))
    is_known = parting.first.is_exact and not parting.first.forgotten
    return was_in_it and is_known and not any(left_loop(parting, side) for side in parting.sides)


def find_early_exit(parting: Parting) -> EarlyExit | None:
    for stayer in reversed(parting.sides):
        loop = left_loop(parting, stayer)
        if loop and (found := _LoopInQuestion(parting, stayer, loop).judge()):
            return found
    return None


class _LoopInQuestion:
    def __init__(self, parting: Parting, stayer: RankGroup, loop: Construct) -> None:
        self.stayer, self.leaver, self.loop = stayer, parting.other(stayer), loop
        self.is_guarded = any(
            not guard.condition.is_routine and guard.side is self.leaver for guard in parting.guards
        )
        around = list(constructs(stayer.frames))
        self.outer = list(filter(_is_jobs_loop, around[: around.index(loop)]))
        self.inner = around[around.index(loop) + 1 :]

    def judge(self) -> EarlyExit | None:
        data = self.stayer.ranks[0].report.data
        for theirs in data.loaders if data else ():
            if is_inside_loop_of(self.stayer, theirs) and not theirs.exhausted:
                own = loader_like(self.leaver.ranks[0], theirs)
                if own and not self._may_still_be_in(own):
                    return self._by_loaders(own, theirs)
        return self._by_source()

    def _may_still_be_in(self, loader: Loader) -> bool:
        """Tell whether the leaver has only left some loop inside that over batches."""
        if f"for {loader.site.where}" in self.stayer.path:
            return f"for {loader.site.where}" in self.leaver.path
        call = self.leaver.call
        is_rare = call is None or call.submitted <= loader.epoch
        in_library_loop = any(not each.frame.user for each in self.outer)
        return self.loop.frame.user or (in_library_loop and (self.is_guarded or not is_rare))

    def _by_loaders(self, own: Loader, theirs: Loader) -> EarlyExit | None:
        pair = own, theirs
        if own.epoch < theirs.epoch:
            # The stayer may have left that loop too, and have come round to it again.
            is_over_batches = self.loop.where == own.site.where or any(
                not each.frame.user for each in self.outer
            )
            if is_over_batches:
                return None
            cut = own.passes[-1] if own.passes and not has_ended(own) else None
            return EarlyExit(self.leaver, self.stayer, self.loop, self._exits(), False, pair, cut)
        if cut := _pass_cut_short(own, theirs):
            return EarlyExit(self.leaver, self.stayer, self.loop, self._exits(), False, pair, cut)
        if own.batches == (theirs.length or theirs.batches) or (
            own.length and own.length == theirs.length
        ):
            return EarlyExit(self.leaver, self.stayer, self.loop, self._skips(), True, pair)
        return None

    def _by_source(self) -> EarlyExit | None:
        if not self.loop.frame.user or (self.is_guarded and self.outer):
            return None
        if exits := [each for each in self._exits() if not each.is_routine]:
            return EarlyExit(self.leaver, self.stayer, self.loop, exits)
        skips = [each for each in self._skips() if not each.is_routine]
        # In an inner loop, a conditional call may be one for each parameter that has a gradient.
        if skips and not (self.outer and skips[0].jump is None):
            return EarlyExit(self.leaver, self.stayer, self.loop, skips, has_skipped=True)
        return None

    def _exits(self) -> list[Construct]:
        loop = self.loop
        found = [
            Construct(loop.depth, loop.frame, jump.guard, jump)
            for jump in loop.frame.jumps
            if (jump.kind == "break" and jump.loop == loop.block.line)
            or (jump.kind == "return" and jump.line > loop.block.line)
        ]
        if loop.block.text.startswith("while ") and loop.block.text != "while True:":
            found.append(loop)
        return _likeliest_first(found)

    def _skips(self) -> list[Construct]:
        branches = [each for each in self.inner if each.block.kind != "for"]
        earlier = [
            each
            for depth, frame in list(enumerate(self.stayer.frames))[self.loop.depth :]
            for each in skipping_jumps(depth, frame)
            if each.is_continue or depth > self.loop.depth
        ]
        return _likeliest_first([each for each in earlier + branches if each.frame.user])


def _likeliest_first(conditions: list[Construct]) -> list[Construct]:
    return sorted(conditions, key=lambda each: (not each.names_rank, each.is_routine))


def _pass_cut_short(own: Loader, theirs: Loader) -> Pass | None:
    further = {each.epoch: each.batches for each in theirs.passes}
    for each in own.passes:
        is_whole = each.exhausted or each.batches == each.length
        if not is_whole and (each.epoch == own.epoch or each.batches < further.get(each.epoch, 0)):
            return each
    return None
