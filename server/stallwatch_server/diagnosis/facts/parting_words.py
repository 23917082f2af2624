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
    where,
)
from stallwatch_server.diagnosis.facts.rank_groups import RankGroup, doing, merged, name_call
from stallwatch_server.diagnosis.model import Evidence
from stallwatch_server.text.words import name_ranks

_CONDITIONS_SHOWN = 3


def opening(parting: Parting, loop: Construct | None = None) -> str:
    """``The ranks parted after step 120, in Model.training_step``

    That is the last frame which the sides share, or the one whose ``loop`` a side has left.
    """
    first, words = parting.first, []
    if first.step:
        words.append(f"{'after' if first.is_exact else 'no later than'} step {first.step:,}")
    elif first.place > 1:
        words.append(f"{'at' if first.is_exact else 'no later than'} collective {first.place:,}")
    shared = (*parting.shared, loop.frame) if loop else parting.shared
    if parting.has_one_path:
        shared = shared[: max((at + 1 for at, f in enumerate(shared) if f.user), default=0)]
    if any(frame.user for frame in shared):
        words.append(f"in {_function(shared[-1])}")
    return " ".join(["The ranks parted", ", ".join(words)]).strip()


def _function(frame: Line) -> str:
    function = frame.function.rpartition("<locals>.")[2]
    return frame.file if function in ("", "<module>") else function


def _while(activity: profiles.Activity | None) -> str:
    return f", {activity.doing}" if activity else ""


def tell(parting: Parting, side: RankGroup) -> str:
    """``rank 0 submitted barrier at train.py:52, saving a checkpoint``"""
    return f"{name_ranks(parting.ranks_of(side))} {deed(parting, side)}"


def deed(parting: Parting, side: RankGroup) -> str:
    if side.call is None:
        return "finished without it"
    if side in parting.first.forgotten:
        return "went on"
    at = f" at {side.where}" if side.where else ""
    activity = activity_of(side.frames, parting.other(side).frames)
    return f"submitted {_operation(side)}{at}{_while(activity)}"


def aftermath(parting: Parting) -> str:
    """Say so if the different calls were taken for one, so that the ranks wait elsewhere now."""
    sides = parting.sides
    went_on = all(side.later or side in parting.first.forgotten for side in sides)
    is_one_operation = len({side.call and side.call.op for side in sides}) == 1
    may_pair = is_one_operation or parting.first.forgotten
    return " The hang came only later." if went_on and may_pair else ""


def _operation(side: RankGroup) -> str:
    return name_call(side.index, side.call) if side.call and not side.name else side.operation()


def quote(condition: Construct) -> str:
    noun = "loop" if condition.block.kind == "for" else "branch"
    return (
        f"`{condition.text}` at {condition.where}"
        if condition.text
        else f"the {noun} at {condition.where}"
    )


def condition_lines(
    ranks: tuple[int, ...], verb: str, conditions: Iterable[Construct]
) -> list[Evidence]:
    """Show each with its source. A jump's own line follows that of its condition."""
    shown = list(conditions)[:_CONDITIONS_SHOWN]
    return [
        Evidence(ranks, f"{verb} {_source(each.text) or 'the branch'}", each.where)
        for each in shown
    ]


def _source(text: str) -> str:
    return f"`{text}`" if text else ""


def side_lines(parting: Parting, now: list[RankGroup], first: RankGroup) -> list[Evidence]:
    """Show each side's line in the shared frame, its call there, and where it has gone on to."""
    ordered = sorted(
        parting.by_call, key=lambda alike: (first not in alike, alike not in parting.blamed)
    )
    there = [group for alike in ordered for group in alike if group not in parting.first.forgotten]
    lines: list[tuple[RankGroup, tuple[str, str], str | None]] = []
    for group in there:
        other = parting.other(first) if first in next(a for a in ordered if group in a) else first
        lines += _lines_of(group, other, _is_present(group, now))
    order = {number: at for at, group in enumerate(there) for number in group.numbers}
    standing = {group.numbers for group in there if _is_present(group, now)}
    for group in sorted(now, key=lambda group: order.get(group.numbers[0], len(order))):
        if group.numbers not in standing:
            one, many = doing(group)
            lines.append(
                (
                    group,
                    (f"then {one}", f"then {many}") if group.numbers[0] in order else (one, many),
                    group.where,
                )
            )
    return merged(lines)


def _is_present(group: RankGroup, now: list[RankGroup]) -> bool:
    is_latest = all(call is group.call for call in group.later)
    return is_latest and any(each.call is group.call and each.ranks is group.ranks for each in now)


def _lines_of(
    group: RankGroup, other: RankGroup, is_present: bool
) -> list[tuple[RankGroup, tuple[str, str], str | None]]:
    frames, shared = group.frames, len(shared_frames(group.frames, other.frames))
    lines: list[tuple[RankGroup, tuple[str, str], str | None]] = []
    is_at_own_line = shared > fork_depth(frames, other.frames)
    own = frames[shared - is_at_own_line :] if group.path_key != other.path_key else ()
    users = [frame for frame in own if frame.user]
    if is_at_own_line and not own[0].user and len(own) > 1:
        lines.append((group, (f"called {_function(own[1])}",) * 2, where(own[0])))
    if len(users) > 1:
        what = f"ran {_source(users[0].source)}" if users[0].source else "came from"
        lines.append((group, (what, what), where(users[0])))
    nearest = next((frame for frame in reversed(group.frames) if frame.user), None)
    source = f": {_source(nearest.source)}" if nearest and nearest.source else ""
    one, many = doing(group) if is_present else (f"submitted {_operation(group)}",) * 2
    detail = _while(activity_of(group.frames, other.frames)) + source
    return [*lines, (group, (one + detail, many + detail), group.where)]


def fix_for(name: str, *sides: RankGroup) -> str:
    """Return the advice of the library that runs the loop."""
    files = libraries(*(side.frames for side in sides))
    framework = sides[0].ranks[0].report.framework
    return profiles.fix(name, framework, files)
