"""The registry of rules. Each file in ``rules/`` is the kind of incident of that name."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

from stallwatch_server.diagnosis.model import FaultIn

Function = TypeVar("Function", bound=Callable[..., Any])

_RULES = "stallwatch_server.diagnosis.rules"


@dataclass(frozen=True)
class Rule:
    title: str
    fault_in: FaultIn = "unknown"
    """Unless a hypothesis knows better."""
    may_be_the_machine: bool = False
    """Where the fault is unknown, operators hear of it as well as the owner."""
    functions: list[tuple[type, bool, Callable[..., Any]]] = field(default_factory=list)

    def explains(self, fact: type, decisive: bool = False) -> Callable[[Function], Function]:
        """Register a function of ``(fact, facts)``, which may return an ``Abstention``.

        It returns a ``Hypothesis`` for a ``Situation``, and a ``Cause`` for a ``Suspect`` or for a
        ``Rank`` of which nothing was seen. For ``Peers``, the ranks of a job that still runs, it
        yields any number of hypotheses. For a ``Stall`` it may yield a better one than was found.
        A ``decisive`` one is asked before all others.
        """

        def register(function: Function) -> Function:
            self.functions.append((fact, decisive, function))
            return function

        return register


@cache
def kinds() -> dict[str, Rule]:
    names = (each.name for each in pkgutil.iter_modules(importlib.import_module(_RULES).__path__))
    return {name: importlib.import_module(f"{_RULES}.{name}").RULE for name in names}
