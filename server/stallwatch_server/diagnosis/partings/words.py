"""The words for a point of parting: when it was, and what each side did there."""

from collections.abc import Iterable

from stallwatch_agent.wire.ledger import Line
from stallwatch_server.diagnosis import profiles
from stallwatch_server.diagnosis.facts.parting import Parting
from stallwatch_server.diagnosis.facts.paths import (
    Construct,
    activity_of,
    fork_depth,
    libraries,
    shared_frames,
    skipping_jumps,
    where,
)
from stallwatch_server.diagnosis.facts.rank_groups import RankGroup, doing, merged, name_call
from stallwatch_server.diagnosis.model import Evidence
from stallwatch_server.text.words import name_ranks

_CONDITIONS_SHOWN = 3

_Row = tuple[RankGroup, tuple[str, str], str | None]


class Account:
    """Words one parting. The ``construct`` around the call of ``side`` is what parted the ranks."""

    def __init__(
        self, parting: Parting, side: RankGroup, construct: Construct | None = None
    ) -> None:
        self.parting = parting
        self.side = side
        self.other = parting.other(side)
        is_deeper = construct is not None and construct.depth >= len(parting.shared)
        self._inner = construct if is_deeper and construct and construct.frame.user else None

    @property
    def opening(self) -> str:
        """``The ranks parted after step 120, in Model.training_step``"""
        first, words = self.parting.first, []
        if first.step:
            words.append(f"{'after' if first.is_exact else 'no later than'} step {first.step:,}")
        elif first.place > 1:
            words.append(
                f"{'at' if first.is_exact else 'no later than'} collective {first.place:,}"
            )
        shared = (self._inner.frame,) if self._inner else self.parting.shared
        users = [frame for frame in shared if frame.user]
        if users:
            words.append(
                f"in {name_function(users[-1] if self.parting.has_one_path else shared[-1])}"
            )
        return " ".join(["The ranks parted", ", ".join(words)]).strip()

    def who(self, side: RankGroup) -> str:
        return name_ranks(self.parting.ranks_of(side))

    def deed(self, side: RankGroup) -> str:
        """``submitted barrier at train.py:52, saving a checkpoint``"""
        if side.call is None:
            return "finished without it"
        if side in self.parting.first.forgotten:
            return "went on"
        at = f" at {side.where}" if side.where else ""
        other = self.parting.other(side)
        if at and side.where == other.where:  # A helper that both call, from different lines.
            own = side.frames[fork_depth(side.frames, other.frames) :]
            callers = [where(each) for each in own if each.user and where(each) != side.where]
            at += f" (from {callers[0]})" if callers else ""
        return f"submitted {_operation(side)}{at}{self._activity(side)}"

    @property
    def both(self) -> str:
        first = f"{self.who(self.side)} {self.deed(self.side)}"
        if self.side is self.other:
            return f"{first}, and it cannot pair with what came before."
        joint = "while" if self.other.call else "but"
        return f"{first}, {joint} {self.who(self.other)} {self.deed(self.other)}."

    @property
    def aftermath(self) -> str:
        """Say so if the different calls were taken for one, so that the ranks wait elsewhere."""
        forgotten, sides = self.parting.first.forgotten, (self.side, self.other)
        went_on = all(side.later or side in forgotten for side in sides)
        may_pair = forgotten or len({side.call and side.call.op for side in sides}) == 1
        return " The hang came only later." if went_on and may_pair else ""

    def rows(self, now: list[RankGroup]) -> list[Evidence]:
        """Show each side's line in the shared frame, its call, and where it has gone on to."""
        parting = self.parting
        ordered = sorted(
            parting.by_call, key=lambda a: (self.side not in a, a not in parting.blamed)
        )
        there = [g for alike in ordered for g in alike if g not in parting.first.forgotten]
        standing = _standing(there, now)
        rows: list[_Row] = []
        for group in there:
            rows += self._way_to(group)
            one, many = (
                doing(group)
                if group.numbers in standing
                else (f"submitted {_operation(group)}",) * 2
            )
            nearest = next((frame.source for frame in reversed(group.frames) if frame.user), "")
            detail = self._activity(group) + (f": `{nearest}`" if nearest else "")
            rows.append((group, (one + detail, many + detail), group.where))
        order = {group.numbers: at for at, group in enumerate(there)}
        for group in sorted(now, key=lambda group: order.get(group.numbers, len(order))):
            if group.numbers not in standing:
                then, (one, many) = "then " * (group.numbers in order), doing(group)
                rows.append((group, (then + one, then + many), group.where))
        return merged(rows)

    def _is_on_side(self, group: RankGroup) -> bool:
        return group.path_key == self.side.path_key

    def _activity(self, group: RankGroup) -> str:
        if not self._is_on_side(group):
            activity = activity_of(group.frames, self.side.frames)
        else:
            outside = group.frames[: self._inner.depth] if self._inner else self.other.frames
            activity = activity_of(group.frames, outside)
        return f", {activity.doing}" if activity else ""

    def _way_to(self, group: RankGroup) -> list[_Row]:
        """List the lines by which a side came from the shared frame to its call."""
        is_on_side, rows = self._is_on_side(group), list[_Row]()
        other = self.other if is_on_side else self.side
        if group.path_key == other.path_key or (self._inner and not is_on_side):
            return rows
        depth = self._inner.depth if self._inner else fork_depth(group.frames, other.frames)
        own = group.frames[depth:]
        is_in_shared = depth < len(shared_frames(group.frames, other.frames))
        if is_in_shared and not own[0].user and len(own) > 1:
            rows.append((group, (f"called {name_function(own[1])}",) * 2, where(own[0])))
        users = [frame for frame in own if frame.user]
        if len(users) > 1:
            what = f"ran `{users[0].source}`" if users[0].source else "came from"
            rows.append((group, (what, what), where(users[0])))
        return rows


def name_function(frame: Line) -> str:
    function = frame.function.rpartition("<locals>.")[2]
    return frame.file if function in ("", "<module>") else function


def _operation(side: RankGroup) -> str:
    return name_call(side.index, side.call) if side.call and not side.name else side.operation()


def _standing(there: list[RankGroup], now: list[RankGroup]) -> set[tuple[int, ...]]:
    """Find the ranks that are still in the call at which they parted."""
    present = {group.numbers: group.call for group in now}
    return {
        group.numbers
        for group in there
        if all(call is present.get(group.numbers) for call in (group.call, *group.later))
    }


def _source(construct: Construct) -> str:
    noun = "the loop" if construct.block.kind == "for" else "the branch"
    return f"`{construct.text}`" if construct.text else noun


def quote(construct: Construct) -> str:
    return f"{_source(construct)} at {construct.where}"


def condition_rows(
    ranks: tuple[int, ...], verb: str, conditions: Iterable[Construct]
) -> list[Evidence]:
    shown = list(conditions)[:_CONDITIONS_SHOWN]
    return [Evidence(ranks, f"{verb} {_source(each)}", each.where) for each in shown]


def switch_rows(ranks: tuple[int, ...], side: RankGroup, advice: str) -> list[Evidence]:
    """Show the user's lines that steer a library in the way that the advice speaks of."""
    rows = []
    for name, line in side.index.ledger.switches:
        if name in advice:
            guard = "".join(f" under `{b.text}`" for b in line.blocks[-1:] if b.kind == "if")
            rows.append(
                Evidence(ranks, f"may have been led by `{line.source}`{guard}", where(line))
            )
            by_rank = [each for each in skipping_jumps(0, line) if each.names_rank]
            rows += condition_rows(ranks, "came to that line only past", by_rank[:1])
    return rows[:_CONDITIONS_SHOWN]


def fix_for(name: str, *sides: RankGroup) -> str:
    """Return the advice of the library that runs the loop."""
    files = libraries(*(side.frames for side in sides))
    return profiles.fix(name, sides[0].ranks[0].report.framework, files)


def even_batches_or(remedy: str) -> str:
    return f"give every rank the same number of batches, or {remedy}"
