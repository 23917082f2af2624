"""Where each set of ranks stands, and the words for it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from stallwatch_agent.wire.ledger import OUTSIDER, Call, Site
from stallwatch_server.diagnosis.model import Evidence, Rank
from stallwatch_server.diagnosis.waits.book import MESSAGES, Book, has_outsiders
from stallwatch_server.diagnosis.waits.cohorts import Cohort
from stallwatch_server.text.words import agree

MOST_LINES = 8


@dataclass(frozen=True, eq=False)
class Side:
    ranks: list[Rank]
    book: Book
    call: Call | None = None
    """What it waits in, or failed in. ``None`` for ranks that have ended."""
    name: str | None = None
    is_past: bool = False
    """It waits no longer."""
    later: tuple[Call, ...] = ()
    """What it has submitted since, where this is a look back."""

    @cached_property
    def numbers(self) -> tuple[int, ...]:
        return tuple(sorted(rank.number for rank in self.ranks))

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
        tensors = self.book.ledger.tensors
        pending = [name for each in tensors if each.pending for name in each.names]
        first = [self.name] if self.name else []
        return list(dict.fromkeys(first + pending)) if self.call else []

    def operation(self) -> str:
        """``allreduce "fc.weight" +5``"""
        if self.call is None:
            return "nothing"
        text = name_call(self.book, self.call)
        names = [name for name in self.names if name != self.call.op]
        if names and not names[0].startswith("noname."):
            text += f' "{names[0]}"'
        return text + (f" +{len(names) - 1}" if len(names) > 1 else "")


def name_call(book: Book, call: Call) -> str:
    text = call.op
    if call.needs in MESSAGES:
        peer = "any rank" if call.peer is None else _name_peer(call.peer)
        text += f" {'to' if call.needs == 'send' else 'from'} {peer}"
    elif call.peer not in (None, OUTSIDER):
        text += f" with root {call.peer}"
    group = book.group_of(call)
    if has_outsiders(group):
        text += f" on {group.label} (with processes outside the job)"
    elif group.label != "world":
        size = sum(len(range(*run)) for run in group.members)
        text += f" on {group.label} ({size} {'rank' if size == 1 else 'ranks'})"
    return text


def _name_peer(peer: int) -> str:
    return "a process outside the job" if peer == OUTSIDER else f"rank {peer}"


def waiting_side(cohort: Cohort, is_past: bool = False) -> Side:
    wait = cohort.book.main.waits[0]
    return Side(cohort.ranks, cohort.book, cohort.book.call_of(wait), wait.name, is_past)


def ended_sides(book: Book, ranks: list[Rank]) -> list[Side]:
    alike: dict[Site | None, list[Rank]] = {}
    for rank in ranks:
        alike.setdefault(rank.report.exit_site, []).append(rank)
    return [Side(each, book) for each in alike.values()]


def numbers_in(sides: Iterable[Side]) -> tuple[int, ...]:
    return tuple(sorted(number for side in sides for number in side.numbers))


def doing(side: Side) -> tuple[str, str]:
    """For one rank, and for several."""
    if side.call is None:
        return ("exited", "exited") if side.site else ("has finished", "have finished")
    if side.is_past:
        return f"was in {side.operation()}", f"were in {side.operation()}"
    return f"waits in {side.operation()}", f"wait in {side.operation()}"


def merged(lines: Iterable[tuple[Side, tuple[str, str], str | None]]) -> list[Evidence]:
    """One line for all ranks of which the same is said, in the order given."""
    alike: dict[tuple[tuple[str, str], str | None], list[int]] = {}
    for side, words, where in lines:
        alike.setdefault((words, where), []).extend(side.numbers)
    evidence = [
        Evidence(tuple(sorted(ranks)), agree(ranks, *words), where)
        for (words, where), ranks in alike.items()
    ]
    if rest := evidence[MOST_LINES:]:
        ranks = sorted(number for line in rest for number in line.ranks)
        evidence[MOST_LINES:] = [Evidence(tuple(ranks), "and others, in other operations")]
    return evidence


def positions(sides: Iterable[Side]) -> list[Evidence]:
    return merged((side, doing(side), side.where) for side in sides)


def shared_length(one: tuple[str, ...], other: tuple[str, ...]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


def is_loop(step: str) -> bool:
    return step.startswith("for ")


def is_branch(step: str) -> bool:
    return step.startswith(("if ", "else "))


def line_of(step: str) -> str:
    return step.partition(" ")[2]
