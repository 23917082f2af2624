"""Groups of ranks that stand at the same call, and the words for where they stand."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from stallwatch_agent.wire.ledger import OUTSIDER, Call, Group, Ledger, Site, Tensors, Thread, Wait
from stallwatch_server.diagnosis.facts.cohorts import Cohort
from stallwatch_server.diagnosis.facts.ledger_index import MESSAGES, LedgerIndex, has_outsiders
from stallwatch_server.diagnosis.facts.paths import Path, PathKey, key_of
from stallwatch_server.diagnosis.model import Evidence, Rank
from stallwatch_server.text.words import agree

MOST_LINES = 8


@dataclass(frozen=True, eq=False)
class RankGroup:
    ranks: list[Rank]
    index: LedgerIndex
    call: Call | None = None
    """What it waits in, or failed in. ``None`` for ranks that have ended."""
    name: str | None = None
    is_past: bool = False
    """It waits no longer."""
    later: tuple[Call, ...] = ()
    """What it has submitted since, where this is a look back."""
    prefix: PathKey = ()
    """Outer frames that these ranks alone have always run under."""
    size: int = 0
    """The bytes that it passed, where those of other ranks differ."""

    @cached_property
    def frames(self) -> Path:
        """Its call's whole path."""
        path, depth = self.index.path(self.call) if self.call else (), len(self.prefix)
        return path[depth:] if key_of(path[:depth]) == self.prefix else path

    @cached_property
    def path_key(self) -> PathKey:
        return key_of(self.frames)

    @cached_property
    def numbers(self) -> tuple[int, ...]:
        return tuple(sorted(rank.number for rank in self.ranks))

    @property
    def is_counted(self) -> bool:
        """False where only its place was seen, in a stack or a log, and not how it got there."""
        return self.call is None or self.call.submitted > 0

    @property
    def site(self) -> Site | None:
        return self.call.site if self.call else self.ranks[0].report.exit_site

    @property
    def path(self) -> tuple[str, ...]:
        return self.site.path if self.site else ()

    @property
    def where(self) -> str | None:
        return (self.site.where or None) if self.site else None

    @cached_property
    def names(self) -> list[str]:
        """The one it waits for, then the others that it has submitted in vain."""
        tensors = self.index.ledger.tensors
        pending = [name for each in tensors if each.pending for name in each.names]
        first = [self.name] if self.name else []
        return list(dict.fromkeys(first + pending)) if self.call and not self.later else first

    def operation(self) -> str:
        """``allreduce "fc.weight" +5``"""
        if self.call is None or not self.is_counted:
            return self.call.op if self.call else "nothing"
        text = name_call(self.index, self.call)
        names = [name for name in self.names if name != self.call.op]
        if names and not names[0].startswith("noname."):
            text += f' "{names[0]}"'
        return text + (f" +{len(names) - 1}" if len(names) > 1 else "")


def name_call(index: LedgerIndex, call: Call) -> str:
    text = call.op
    if call.needs in MESSAGES:
        peer = "any rank" if call.peer is None else _name_peer(call.peer)
        text += f" {'to' if call.needs == 'send' else 'from'} {peer}"
    elif call.peer not in (None, OUTSIDER):
        text += f" with root {call.peer}"
    group = index.group_of(call)
    if has_outsiders(group):
        text += f" on {group.label} (with processes outside the job)"
    elif group.label != "world":
        size = sum(len(range(*run)) for run in group.members)
        text += f" on {group.label} ({size} {'rank' if size == 1 else 'ranks'})"
    return text


def _name_peer(peer: int) -> str:
    return "a process outside the job" if peer == OUTSIDER else f"rank {peer}"


def waiting_group(cohort: Cohort, is_past: bool = False) -> RankGroup:
    wait = cohort.index.main.waits[0]
    return RankGroup(cohort.ranks, cohort.index, cohort.index.call_of(wait), wait.name, is_past)


def uncounted_ledger(size: int, op: str, site: Site, name: str) -> Ledger:
    """Make the ledger of a rank that was seen in one call. Calls of equal ``name`` can pair.

    The site's path may hold ``after f.py:3`` for a loop that the rank is known to have left.
    """
    world = Group(key="", label="world", pairing="name", members=((0, size, 1),), exact=False)
    return Ledger(
        groups=(world,),
        calls=(Call(group=0, op=op, needs="all", site=site, submitted=0, pending=1),),
        tensors=(Tensors(call=0, names=(name,), submitted=1, pending=True),),
        threads=(Thread(waits=(Wait(call=0, number=1, name=name),)),),
    )


def ended_groups(index: LedgerIndex, ranks: list[Rank]) -> list[RankGroup]:
    alike: dict[Site | None, list[Rank]] = {}
    for rank in ranks:
        alike.setdefault(rank.report.exit_site, []).append(rank)
    return [RankGroup(each, index) for each in alike.values()]


def numbers_in(groups: Iterable[RankGroup]) -> tuple[int, ...]:
    return tuple(sorted(number for group in groups for number in group.numbers))


def doing(group: RankGroup) -> tuple[str, str]:
    """Say what it does, worded for one rank and for several."""
    if group.call is None and group.index.ledger.is_closing:
        return "shuts down its process group", "shut down their process groups"
    if group.call is None:
        return ("exited", "exited") if group.site else ("has finished", "have finished")
    if group.is_past:
        return f"was in {group.operation()}", f"were in {group.operation()}"
    return f"waits in {group.operation()}", f"wait in {group.operation()}"


def merged(lines: Iterable[tuple[RankGroup, tuple[str, str], str | None]]) -> list[Evidence]:
    """One line for all ranks of which the same is said, in the order given."""
    alike: dict[tuple[tuple[str, str], str | None], list[int]] = {}
    for group, words, where in lines:
        alike.setdefault((words, where), []).extend(group.numbers)
    evidence = [
        Evidence(tuple(sorted(ranks)), agree(ranks, *words), where)
        for (words, where), ranks in alike.items()
    ]
    if rest := evidence[MOST_LINES:]:
        ranks = sorted(number for line in rest for number in line.ranks)
        evidence[MOST_LINES:] = [Evidence(tuple(ranks), "and others, in other operations")]
    return evidence


def positions(groups: Iterable[RankGroup]) -> list[Evidence]:
    return merged((group, doing(group), group.where) for group in groups)


def shared_length(one: tuple[str, ...], other: tuple[str, ...]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


def is_loop(step: str) -> bool:
    return step.startswith("for ")


def is_branch(step: str) -> bool:
    return step.startswith(("if ", "else "))


def line_of(step: str) -> str:
    return step.partition(" ")[2]
