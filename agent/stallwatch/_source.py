"""Which loops and branches enclose a line of the user's code."""

from __future__ import annotations

import _ast as ast  # The same nodes, without the time that importing ast takes.
import sys
import warnings

_NAME = "<stallwatch>"
_LARGEST_FILE = 2_000_000
_trees: dict[str, ast.Module | None] = {}

LOOPS = (ast.For, ast.AsyncFor, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def _read(filename: str) -> bytes | str:
    if filename == "<string>":
        arguments: list[str] = getattr(sys, "orig_argv", [])
        return arguments[arguments.index("-c") + 1]
    with open(filename, "rb") as file:
        return file.read(_LARGEST_FILE)


def parse(filename: str) -> ast.Module | None:
    if filename not in _trees:
        # The compiler would warn a second time. catch_warnings is no way out: it makes Python
        # forget which warnings it has already shown.
        quiet = ("ignore", None, Warning, _NAME, 0)
        filters: list[object] = warnings.filters  # type: ignore[assignment]
        filters.insert(0, quiet)
        try:
            tree = compile(_read(filename), _NAME, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
            _trees[filename] = tree  # type: ignore[assignment]
        except (OSError, SyntaxError, ValueError, IndexError, RecursionError):
            _trees[filename] = None
        finally:
            filters.remove(quiet)
    return _trees[filename]


def _holds(node: ast.AST, line: int) -> bool:
    if not hasattr(node, "lineno"):  # a case of a match
        return any(_holds(child, line) for child in getattr(node, "body", ()))
    return bool(node.lineno <= line <= getattr(node, "end_lineno", 0))


def enclosing(filename: str, line: int) -> list[tuple[ast.AST, str]]:
    """The statements around a line within its function, outermost first.

    Each comes with the field that holds the line, such as ``body`` or ``orelse``, and the last
    one, whose own line it is, with ``""``.
    """
    chain: list[tuple[ast.AST, str]] = []
    node: ast.AST | None = parse(filename)
    while node is not None:
        inside = (
            (field, child)
            for field in ("body", "orelse", "handlers", "finalbody", "cases")
            for child in getattr(node, field, ())
            if _holds(child, line)
        )
        field, child = next(inside, ("", None))
        if isinstance(node, (*_SCOPES, ast.Module)):
            chain.clear()
        else:
            chain.append((node, field))
        node = child
    return chain


def _is_main_guard(node: ast.If) -> bool:
    return getattr(getattr(node.test, "left", None), "id", None) == "__name__"


def constructs(filename: str, line: int) -> list[tuple[str, int]]:
    """The loops (``for``) and branches (``if``, ``else``) around a line, with their first lines."""
    found = []
    for node, field in enclosing(filename, line):
        if isinstance(node, LOOPS):
            if field == "body" or (field == "" and isinstance(node, ast.While)):
                found.append(("for", node.lineno))
        elif isinstance(node, ast.If) and field and not _is_main_guard(node):
            found.append(("if" if field == "body" else "else", node.lineno))
        elif isinstance(node, ast.ExceptHandler):
            found.append(("if", node.lineno))
    return found
