"""Judges from a loop's own code whether its ranks need equal numbers of batches.

The endings and drivers are explained in ``wire.data``. In doubt, a loop is ``open``.
"""

import ast
import re
from collections.abc import Iterable, Mapping
from typing import Any

from stallwatch_agent.source.constants import Constants
from stallwatch_agent.source.syntax import LOOPS, enclosing, parse
from stallwatch_agent.wire.data import Driver, Ending

_WRAPPERS = ("enumerate", "iter", "tqdm", "track")
_ITERTOOLS = ("islice", "takewhile", "cycle", "chain", "from_iterable", "zip_longest")
_EXITS = ("exit", "_exit", "quit", "Abort")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)


def _callee(call: ast.Call) -> str:
    return getattr(call.func, "id", None) or getattr(call.func, "attr", "")


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    parts = (part for node in nodes for part in ast.walk(node))
    return {getattr(part, "id", None) or getattr(part, "attr", "") for part in parts} - {"", "self"}


def judge_loop(
    source: bytes, line: int, function: str, values: Mapping[str, Any]
) -> tuple[Ending, Driver]:
    """Return the ending and the driver of the loop that asks for its iterator at that line."""
    tree = parse(source)
    chain = enclosing(tree, line) if tree else []
    if tree is None or not chain:
        return "open", "other"
    if len(chain) > 1 and getattr(chain[-2][0], "lineno", 0) == line:
        chain.pop()  # The loop and its body are on one line.
    *around, (loop, _) = chain
    if not isinstance(loop, ast.For):
        return "open", "next"
    outer = [node for node, field in around if isinstance(node, LOOPS) and field == "body"]
    code = _LoopCode(tree, values, loop)
    if code.is_made_up_for() or code.has_budget(outer):
        return "open", "for"
    if not code.may_cut_short():
        return "plain", "for"
    # With no loop over epochs in sight, the caller may go round until its steps are done.
    return ("capped" if outer or function == "<module>" else "open"), "for"


class _LoopCode:
    def __init__(self, tree: ast.Module, values: Mapping[str, Any], loop: ast.For) -> None:
        self._tree = tree
        self._loop = loop
        self._constants = Constants(tree, values)

    def _inside(self, loop: ast.AST, *skip: type) -> list[ast.AST]:
        return list(self._constants.reachable(loop, (*_SCOPES, *skip)))

    def has_budget(self, outer: list[Any]) -> bool:
        """Say whether training ends after some number of steps, wherever in its data it is."""
        for node in self._inside(self._loop):
            if isinstance(node, ast.Return):
                return True
            if isinstance(node, ast.Call) and _callee(node) in _EXITS:
                return True
            if isinstance(node, ast.Raise) and re.search(
                "Stop|Exit|Done", " ".join(_names([node]))
            ):
                return True
        ends_early = any(
            isinstance(loop, ast.While)
            or "count" in _names([loop.iter])
            or any(isinstance(node, (ast.Break, ast.Return)) for node in self._own(loop))
            for loop in outer
        )
        return ends_early and self.may_cut_short()

    def _own(self, loop: ast.AST) -> list[ast.AST]:
        return self._inside(loop, *LOOPS)

    def may_cut_short(self) -> bool:
        if any(isinstance(node, (ast.Break, ast.Continue)) for node in self._own(self._loop)):
            return True
        return self._is_limited() or self._compares_its_count()

    def _is_limited(self) -> bool:
        """Say whether something that runs no Python stands between the loop and its source."""
        expressions, names = [self._loop.iter], _names([self._loop.iter])
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Assign) and names & _names(node.targets):
                expressions.append(node.value)
        return any(map(self._limits, expressions))

    def _limits(self, node: ast.AST) -> bool:
        if isinstance(node, ast.IfExp):
            truth = self._constants.truth(node.test)
            branches = [node.body] * (truth is not False) + [node.orelse] * (truth is not True)
            return any(map(self._limits, branches))
        if not isinstance(node, ast.Call):
            return isinstance(node, ast.GeneratorExp)
        name = _callee(node)
        if name in _WRAPPERS:
            return any(map(self._limits, node.args))
        if isinstance(node.func, ast.Attribute):
            return name in _ITERTOOLS
        return self._constants.is_itertools(name) or name in (*_ITERTOOLS, "zip", "map", "filter")

    def _compares_its_count(self) -> bool:
        """Say whether the body tests its own count, as in ``if index < shortest: train()``."""
        inside = self._inside(self._loop)
        targets: list[ast.AST] = [each.target for each in inside if isinstance(each, ast.AugAssign)]
        if isinstance(self._loop.target, ast.Tuple):
            targets.append(self._loop.target.elts[0])
        counters = _names(targets)
        tests = (
            node.test
            for node in inside
            if isinstance(node, (ast.If, ast.IfExp)) and self._constants.truth(node.test) is None
        )
        return any(
            isinstance(part, ast.Compare)
            and isinstance(part.ops[0], _ORDERINGS)
            and counters & _names([part])
            for test in tests
            for part in ast.walk(test)
        )

    def is_made_up_for(self) -> bool:
        """Say whether a loop follows in which a short rank could make its missing steps."""
        for parent in ast.walk(self._tree):
            for field in ("body", "orelse", "finalbody"):
                block = getattr(parent, field, None)
                if isinstance(block, list) and self._loop in block:
                    after = [*self._loop.orelse, *block[block.index(self._loop) + 1 :]]
                    nodes = self._inside(ast.Module(body=after, type_ignores=[]))
                    return any(map(_could_pad, nodes + self._in_helpers(nodes)))
        return False

    def _in_helpers(self, nodes: list[ast.AST]) -> list[ast.AST]:
        """List the code of the functions that they call, without loops over some data."""
        called = {_callee(node) for node in nodes if isinstance(node, ast.Call)}
        return [
            node
            for function in ast.walk(self._tree)
            if isinstance(function, ast.FunctionDef) and function.name in called
            for node in self._inside(function)
            if not (isinstance(node, ast.For) and "len" in _names([node.iter]))
        ]


def _could_pad(node: ast.AST) -> bool:
    if isinstance(node, ast.For) and isinstance(node.iter, ast.Call):
        arguments = node.iter.args
        return _callee(node.iter) == "range" and bool(_names(arguments))
    return isinstance(node, ast.While)


def calls_join(source: bytes, values: Mapping[str, Any]) -> bool:
    """Say whether a file calls Horovod's ``join``, which the first epoch has yet to reach."""
    mentions_it = b"join" in source and (b"hvd" in source or b"horovod" in source)
    tree = parse(source) if mentions_it else None
    if tree is None:
        return False
    aliases = {"hvd", "horovod"}
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                if f"{getattr(node, 'module', '')} {alias.name}".strip().startswith("horovod"):
                    aliases.add(alias.asname or alias.name)
                    if alias.name == "join":
                        return True
    return any(
        isinstance(node, ast.Attribute) and node.attr == "join" and aliases & _names([node.value])
        for node in Constants(tree, values).reachable(tree)
    )
