"""Finds the branches of a script that cannot run, going by settings that it never changes."""

import ast
import operator
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from stallwatch._data.loop_facts import ITERTOOLS, digest

_UNKNOWN = object()
_PLAIN = (type(None), bool, int, float, str)
_COMPARISONS: dict[type, Any] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda a, b: a in b,
    ast.NotIn: lambda a, b: a not in b,
}
_REPEATS = (ast.For, ast.While, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


def _runs_once(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _REPEATS):
            yield from _runs_once(child)


def _bindings(nodes: Iterator[ast.AST]) -> Counter[str]:
    names: Counter[str] = Counter()
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names[node.id] += 1
        elif isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            names[f".{node.attr}"] += 1
        elif isinstance(node, ast.arg):
            names[node.arg] += 1
    return names


class Constants:
    """Evaluates conditions over ``values``, a module's plain globals with texts as digests."""

    def __init__(self, tree: ast.Module, values: Mapping[str, Any]) -> None:
        self._values = values
        self._bound = _bindings(ast.walk(tree))
        self._bound_at_top = _bindings(_runs_once(tree))

    def is_itertools(self, name: str) -> bool:
        return bool(self._values.get(name) == ITERTOOLS)

    def _global(self, node: ast.AST, attribute: str = "") -> Any:
        if isinstance(node, ast.Name) and self._bound[node.id] == self._bound_at_top[node.id] == 1:
            return self._values.get(node.id + attribute, _UNKNOWN)
        return _UNKNOWN

    def _value(self, node: ast.AST) -> Any:
        value = self._global(node)
        if isinstance(node, ast.Constant):
            value = digest(node.value) if isinstance(node.value, str) else node.value
        elif isinstance(node, (ast.Tuple, ast.List, ast.Set)):
            items = [self._value(item) for item in node.elts]
            return _UNKNOWN if _UNKNOWN in items else items
        elif isinstance(node, ast.Attribute) and not self._bound[f".{node.attr}"]:
            value = self._global(node.value, f".{node.attr}")
        return value if type(value) in _PLAIN else _UNKNOWN

    def truth(self, node: ast.AST) -> bool | None:
        if isinstance(node, ast.BoolOp):
            decisive = isinstance(node.op, ast.Or)
            truths = [self.truth(value) for value in node.values]
            return decisive if decisive in truths else None if None in truths else not decisive
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            truth = self.truth(node.operand)
            return None if truth is None else not truth
        if isinstance(node, ast.Compare) and len(node.ops) == 1:
            left, right = self._value(node.left), self._value(node.comparators[0])
            if left is _UNKNOWN or right is _UNKNOWN:
                return None
            if isinstance(right, str) and not isinstance(node.ops[0], (ast.Eq, ast.NotEq)):
                return None  # Digests have no order and no parts.
            try:
                return bool(_COMPARISONS[type(node.ops[0])](left, right))
            except TypeError:
                return None
        value = self._value(node)
        return None if value is _UNKNOWN else bool(value)

    def reachable(self, node: ast.AST, skip: tuple[type, ...] = ()) -> Iterator[ast.AST]:
        """Yield all inside ``node`` that may run. Nodes to ``skip`` are not entered."""
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.If):
            truth = self.truth(node.test)
            if truth is not None:
                children = list(node.body if truth else node.orelse)
        for child in children:
            yield child
            if not isinstance(child, skip):
                yield from self.reachable(child, skip)
