"""Finds which loops and branches enclose a line of the user's code."""

import ast
import io
import itertools
import tokenize
import warnings
from collections.abc import Iterator
from importlib.util import decode_source
from typing import NamedTuple

from stallwatch_agent.process.guard import log_error

LOOPS = (ast.For, ast.AsyncFor, ast.While)
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_BLOCKS = ("body", "orelse", "handlers", "finalbody", "cases")
_MOST_REPAIRS = 32
_LAYOUT = (tokenize.NL, tokenize.COMMENT, tokenize.INDENT, tokenize.DEDENT)
_PLAIN_STATEMENTS = {
    **{word: f"{word} _:" for word in ("if", "elif", "while", "with", "except", "class")},
    **dict.fromkeys(("def", "async"), "def _():"),
    "for": "for _ in zip():",
    "return": "return",
    "raise": "raise",
}


class Block(NamedTuple):
    """The lines of a loop's body (``for``), of a branch (``if``, ``else``), or of a ``scope``."""

    kind: str
    line: int
    """Where its statement starts."""
    first: int
    last: int


def parse(source: bytes) -> ast.Module | None:
    """Parse source, simplifying statements that are too new, as the job's Python may be newer."""
    try:
        text = decode_source(source)
        for _ in range(_MOST_REPAIRS):
            try:
                with warnings.catch_warnings(action="ignore"):
                    return ast.parse(text)
            except SyntaxError as error:
                text = _simplify(text, error.lineno or 0)
    except (SyntaxError, ValueError, RecursionError, MemoryError, tokenize.TokenError) as error:
        # Without its text, which may quote a line that holds a secret.
        log_error(__name__, "parsing a source file", ValueError(type(error).__name__))
    return None


def _simplify(text: str, line: int) -> str:
    """Replace the statement at that line by a plain one of its kind, on as many lines."""
    first = None
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if first is None and token.type not in _LAYOUT:
            first = token
        if first and token.type == tokenize.NEWLINE:
            if token.end[0] >= line:
                (start, indent), end = first.start, token.end[0]
                lines = text.split("\n")
                plain = lines[start - 1][:indent] + _PLAIN_STATEMENTS.get(first.string, "pass")
                lines[start - 1 : end] = [plain, *[""] * (end - start)]
                return "\n".join(lines)
            first = None
    raise ValueError("the error is in no statement")


def _span(nodes: list[ast.AST]) -> tuple[int, int]:
    first, last = nodes[0], nodes[-1]
    if isinstance(first, ast.match_case):  # It has no lines of its own.
        return _span([*first.body])
    return getattr(first, "lineno", 0), getattr(last, "end_lineno", 0)


def children(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    return ((field, child) for field in _BLOCKS for child in getattr(node, field, ()))


def enclosing(tree: ast.Module, line: int) -> list[tuple[ast.AST, str]]:
    """List the statements around a line within its function, outermost first.

    Each comes with the field that holds the line, such as ``body`` or ``orelse``, and the last
    one, whose own line it is, with ``""``.
    """

    def holds(node: ast.AST) -> bool:
        first, last = _span([node])
        return first <= line <= last

    chain: list[tuple[ast.AST, str]] = []
    node: ast.AST | None = tree
    while node is not None:
        field, child = next((each for each in children(node) if holds(each[1])), ("", None))
        if isinstance(node, (*SCOPES, ast.Module)):
            chain.clear()
        else:
            chain.append((node, field))
        node = child
    return chain


def blocks_of(tree: ast.Module) -> list[Block]:
    """List a tree's blocks, outer before inner. They take far less memory than the tree."""
    return [block for node in ast.walk(tree) for block in _own_blocks(node)]


def _own_blocks(node: ast.AST) -> Iterator[Block]:
    if isinstance(node, SCOPES):
        yield Block("scope", node.lineno, *_span([node]))
    elif isinstance(node, ast.While):
        yield Block("for", node.lineno, node.lineno, _span([*node.body])[1])
    elif isinstance(node, LOOPS):
        yield Block("for", node.lineno, *_span([*node.body]))
    elif isinstance(node, ast.ExceptHandler):
        yield Block("if", node.lineno, *_span([node]))
    elif isinstance(node, ast.If) and not is_main_guard(node):
        for kind, body in (("if", node.body), ("else", node.orelse)):
            if body:
                yield Block(kind, node.lineno, *_span([*body]))


def is_main_guard(node: ast.If) -> bool:
    return getattr(getattr(node.test, "left", None), "id", None) == "__name__"


def constructs(blocks: list[Block], line: int) -> list[tuple[str, int]]:
    """List the loops and branches around a line within its function, with their first lines."""
    around = [block for block in reversed(blocks) if block.first <= line <= block.last]
    inside = itertools.takewhile(lambda block: block.kind != "scope", around)
    return [(block.kind, block.line) for block in inside][::-1]
