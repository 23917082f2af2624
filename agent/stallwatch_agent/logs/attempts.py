"""Gathers what each rank says, and whom it names, for each attempt of a job."""

from typing import Any

from msgspec.structs import asdict, replace

from stallwatch_agent.logs.history import BoundedHistory
from stallwatch_agent.logs.lines import MAX_WRITERS
from stallwatch_agent.wire.logs import Accusation, Charge, FailedAttempt, RankError, Trouble

_WEIGHT: dict[Trouble, int] = {
    "idle": 0,
    "interrupted": 1,
    "crash": 2,
    "pending": 3,
    "lost peer": 4,
    "timeout": 5,
    "mismatch": 6,
}
"""Of several things that a rank says, the one that tells most stands."""
_MAX_NAMELESS = 64
_MAX_ACCUSATIONS = 64


class Attempts:
    def __init__(self, notes: set[str]) -> None:
        self.history: BoundedHistory[FailedAttempt] = BoundedHistory()
        self.first_exit: int | None = None
        self.ended_at = 0
        """The line at which a launcher last reported an end."""
        self.errors: dict[int, RankError] = {}
        self._notes = notes
        self._nameless: list[RankError] = []
        self._accusations: dict[tuple[Charge, str], tuple[Accusation, set[int]]] = {}
        self._last_line = 0

    def record(self, error: RankError) -> None:
        self._last_line = error.line
        if error.rank is None:
            self._nameless = [*self._nameless[1 - _MAX_NAMELESS :], error]
            return
        known = self.errors.get(error.rank)
        if known and known.line < self.ended_at and not _repeats(error, known):
            self._close(self.ended_at)
            known = None
        if known is None and len(self.errors) >= MAX_WRITERS:
            self._notes.add(f"Errors of more than {MAX_WRITERS:,} ranks: the rest were not read.")
        else:
            self.errors[error.rank] = _merged(known, error) if known else error

    def amend(self, error: RankError, **facts: Any) -> None:
        """Add to an error, unless one about another collective stands for its rank."""
        if error.rank is None:
            self._nameless = [replace(e, **facts) if e == error else e for e in self._nameless]
        elif (known := self.errors.get(error.rank)) and known.sequence == error.sequence:
            self.errors[error.rank] = replace(known, **facts)

    def accuse(self, accusation: Accusation) -> None:
        """Many ranks print one accusation, and its names may come a line at a time."""
        key = accusation.charge, accusation.subject
        if key in self._accusations or len(self._accusations) < _MAX_ACCUSATIONS:
            known, ranks = self._accusations.get(key, (accusation, set()))
            if len(ranks) < MAX_WRITERS:
                ranks.update(accusation.ranks)
            arrived = accusation.arrived or known.arrived
            self._accusations[key] = replace(accusation, arrived=arrived), ranks
            self._last_line = accusation.line

    def finish(self) -> None:
        self._close(self._last_line + 1)

    def _close(self, before: int) -> None:
        """File the errors above a line. Crashes alone, which held nobody up, are no stall."""
        errors = [e for e in (*self.errors.values(), *self._nameless) if e.line < before]
        if any(error.trouble not in ("crash", "idle", "interrupted") for error in errors):
            self.history.append(
                FailedAttempt(
                    errors=tuple(errors),
                    line=min(error.line for error in errors),
                    last_line=max(error.line for error in errors),
                    accusations=tuple(
                        replace(accusation, ranks=tuple(sorted(ranks)))
                        for accusation, ranks in self._accusations.values()
                        if accusation.line < before
                    ),
                    first_exit=self.first_exit,
                )
            )
        self.errors = {rank: e for rank, e in self.errors.items() if e.line >= before}
        self._nameless = [error for error in self._nameless if error.line >= before]
        self._accusations = {k: a for k, a in self._accusations.items() if a[0].line >= before}
        self.first_exit = None


def _repeats(error: RankError, known: RankError) -> bool:
    """Tell whether it is more about the same collective, printed after a launcher gave up."""
    is_numbered = known.sequence is not None and error.trouble != "crash"
    return is_numbered and error.sequence in (None, known.sequence)


def _merged(known: RankError, new: RankError) -> RankError:
    """Keep the weightier error, or the earlier collective, and fill its gaps from the other."""
    if "crash" in (known.trouble, new.trouble) or "idle" in (known.trouble, new.trouble):
        return new if _WEIGHT[new.trouble] > _WEIGHT[known.trouble] else known
    main, other = sorted(
        (known, new), key=lambda e: (-_WEIGHT[e.trouble], e.sequence is None, e.sequence or 0)
    )
    if main.sequence is not None and other.sequence != main.sequence:
        # The host runs ahead of the device, so its traceback is not that of the collective.
        return main
    gaps: dict[str, Any] = {
        name: value for name, value in asdict(other).items() if getattr(main, name) in (None, ())
    }
    return replace(main, **gaps, line=known.line)
