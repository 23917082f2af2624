"""Reads what decides whether a line runs: the loops, branches and jumps of its function."""

import ast
import inspect
import re
import tokenize
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.util import decode_source
from typing import Literal, NamedTuple

from stallwatch._secrets import redact
from stallwatch_agent.source.syntax import (
    LOOPS,
    SCOPES,
    blocks_of,
    children,
    enclosing,
    is_main_guard,
    parse,
)
from stallwatch_agent.wire.base import clip
from stallwatch_agent.wire.ledger import MAX_SWITCHES, Block, Jump

_LONGEST_TEXT = 120
_MOST_BLOCKS = 32
_MOST_JUMPS = {True: 12, False: 4}
"""In the user's code, and in a library's."""
_MOST_KEPT = 4096
_SWITCH = re.compile(rb"(?<=\.)should_\w+(?= *\|?=[^=])|no_sync|EarlyStopping\w*(?=\()")
_AGREEMENT = re.compile(r"=.*(reduce|broadcast|check_trigger)\w*\(")
_JUMPS: dict[type, Literal["break", "continue", "return"]] = {
    ast.Break: "break",
    ast.Continue: "continue",
    ast.Return: "return",
}
_FUNCTION = re.compile(
    r"(?=([ \t]*))(?:\1@.*\n)*+\1(?:async )?def .*\n(?:(?:\1[ \t)].*|[ \t]*(?:#.*)?)(?:\n|\Z))*+"
)

Chain = list[tuple[ast.AST, str]]


class Surroundings(NamedTuple):
    source: str = ""
    blocks: tuple[Block, ...] = ()
    jumps: tuple[Jump, ...] = ()


class Switch(NamedTuple):
    name: str
    line: int
    around: Surroundings
    reach: range | None
    """The lines of its function, where it acts only on calls that are made from there."""


_known: dict[tuple[int, int, int], Surroundings] = {}
"""A node's ranks all run the same files."""


def surroundings(
    source: bytes, function: str, first: int, line: int, is_users: bool
) -> Surroundings:
    """Describe a line of the function that starts at ``first``. Strings lose their secrets."""
    key = hash(source), first, line
    if key not in _known:
        if len(_known) >= _MOST_KEPT:
            _known.clear()
        # Only the user's file is parsed whole: a library's may have thousands of lines.
        is_statement = not function.endswith(">")
        tree = _parse(source) if is_users else _function_at(source, first) if is_statement else None
        try:
            _known[key] = _describe(tree, line, is_users, is_statement or function == "<module>")
        except RecursionError:
            _known[key] = Surroundings()
    return _known[key]


@lru_cache(maxsize=8)
def switches(source: bytes) -> list[Switch]:
    """Find the lines that steer a library. They have returned by the time that it acts on them."""
    found: list[Switch] = []
    for number, line in enumerate(source.splitlines(), 1):
        if (match := _SWITCH.search(line.partition(b"#")[0])) and len(found) < MAX_SWITCHES:
            name, around = match[0].decode(), surroundings(source, "", 0, number, is_users=True)
            if around.source and not _AGREEMENT.search(around.source):
                # It may be one argument of a long statement.
                text = around.source if name in around.source else f"{name}(...)"
                reach = _lines_of_function(source, number) if name == "no_sync" else None
                found.append(Switch(clip(name), number, around._replace(source=clip(text)), reach))
    return found


def _lines_of_function(source: bytes, line: int) -> range | None:
    tree = _parse(source)
    blocks = blocks_of(tree) if tree else []
    spans = (range(each.first, each.last + 1) for each in blocks if each.kind == "scope")
    return min((span for span in spans if line in span), key=len, default=None)


@lru_cache(maxsize=1)
def _parse(source: bytes) -> ast.Module | None:
    return parse(source)


@lru_cache(maxsize=1)
def _function_at(source: bytes, first: int) -> ast.Module | None:
    """Parse one function of a file, and keep its lines' numbers."""
    try:
        rest = decode_source(source).split("\n", first - 1)[-1]
        opening = "if 1:" * rest.startswith((" ", "\t")) + "\n" * (first - 1)
        # Its indentation nearly always tells where it ends, and tokenizing is slow.
        if found := _FUNCTION.match(rest):
            with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
                return ast.parse(opening + found[0])
        block = inspect.getblock([f"{each}\n" for each in rest.split("\n")])
    except (SyntaxError, ValueError, RecursionError, MemoryError, tokenize.TokenError):
        return None
    return parse((opening + "".join(block)).encode())


def _describe(tree: ast.Module | None, line: int, is_users: bool, is_own: bool) -> Surroundings:
    """A lambda or a comprehension has no blocks of its own: they belong to the frame outside."""
    chain = enclosing(tree, line) if tree else []
    if tree is None or not chain:
        return Surroundings()
    source = _heading(chain[-1][0]) if is_users else ""
    if not is_own:
        return Surroundings(source)
    blocks = tuple(_blocks(chain))[-_MOST_BLOCKS:]
    loops = {block.line for block in blocks if block.kind == "for"}
    # A jump matters if it comes before the line, or leaves a loop that would come back to it.
    jumps = [
        jump
        for jump, around in _jumps(_scope_of(tree, line), [])
        if not any(node is around[-1][0] and field == around[-1][1] for node, field in chain)
        and (
            jump.loop in loops
            or (jump.kind == "return" and (jump.line < line or _lines(around) & loops))
        )
    ]
    jumps.sort(key=lambda jump: (jump.kind == "return", abs(jump.line - line)))
    return Surroundings(source, blocks, tuple(jumps[: _MOST_JUMPS[is_users]]))


def _lines(chain: Chain) -> set[int]:
    return {getattr(node, "lineno", 0) for node, _ in chain}


def _scope_of(tree: ast.AST, line: int) -> ast.AST:
    """Find the innermost function or class around a line, without a look at the others."""
    scope, nodes = tree, [tree]
    for node in nodes:
        scope = node if isinstance(node, SCOPES) else scope
        nodes += [
            child
            for _, child in children(node)
            if getattr(child, "lineno", 0) <= line <= getattr(child, "end_lineno", line)
        ]
    return scope


def _blocks(chain: Chain) -> Iterator[Block]:
    for node, field in chain:
        if isinstance(node, ast.While) or (isinstance(node, LOOPS) and field == "body"):
            yield Block("for", node.lineno, _heading(node))
        elif isinstance(node, ast.ExceptHandler):
            yield Block("if", node.lineno, _heading(node))
        elif isinstance(node, ast.match_case):
            yield Block("if", node.pattern.lineno, _heading(node))
        elif isinstance(node, ast.If) and field and not is_main_guard(node):
            yield Block("if" if field == "body" else "else", node.lineno, _heading(node))


def _jumps(node: ast.AST, around: Chain) -> Iterator[tuple[Jump, Chain]]:
    """Yield the conditional jumps of a function, each with the statements around it."""
    for field, child in children(node):
        chain = [*around, (node, field)]
        if type(child) in _JUMPS:
            blocks = list(_blocks(chain))
            loop = next((block.line for block in reversed(blocks) if block.kind == "for"), 0)
            if blocks and blocks[-1].kind != "for":
                yield (
                    Jump(_JUMPS[type(child)], getattr(child, "lineno", 0), blocks[-1], loop),
                    chain,
                )
        elif not isinstance(child, SCOPES):
            yield from _jumps(child, chain)


def _heading(node: ast.AST) -> str:
    """Write a statement without its body and its comments."""
    bare = type(node)(**{name: getattr(node, name, None) for name in node._fields})
    for field, _ in children(node):
        setattr(bare, field, [])
    ast.copy_location(bare, node)
    text = ast.unparse(bare).strip().partition("\n")[0]
    strings = [
        each.value
        for each in ast.walk(bare)
        if isinstance(each, ast.Constant) and isinstance(each.value, (str, bytes))
    ]
    return clip(_without_secrets(text, strings) if strings else text, _LONGEST_TEXT)


def _without_secrets(text: str, strings: list[str | bytes]) -> str:
    """Hide each string that the filter would change, alone or after the name that precedes it."""
    filtered = redact(text.replace(" == ", " = ").replace(" != ", " = "))
    for string in strings:
        written = repr(string).removeprefix("b")[1:-1]
        if written and (
            filtered.count(written) < text.count(written) or redact(written) != written
        ):
            if written not in text:
                return filtered
            text = text.replace(written, "***")
    return text
