"""Asks for a length only where asking can change nothing."""

from __future__ import annotations

import dis
from functools import lru_cache

from stallwatch._types import Any

_PURE = ("len", "int", "float", "min", "max", "sum", "abs", "round", "range", "ceil", "floor")
_CHANGES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "GET_ITER")
_CALLS = ("CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX")
_LONGEST = 2**48


@lru_cache(maxsize=64)
def _only_calculates(code: Any) -> bool:
    instructions = list(dis.get_instructions(code))
    calls = sum(each.opname in _CALLS for each in instructions)
    pure = sum(each.opname != "LOAD_FAST" and each.argval in _PURE for each in instructions)
    return calls <= pure and not any(each.opname in _CHANGES for each in instructions)


def is_safe_to_ask(sized: object) -> bool:
    """Say whether ``len`` only calculates. Some samplers shuffle and read all their data for it."""
    method = getattr(type(sized), "__len__", None)
    code = getattr(method, "__code__", None)
    return method is not None and (code is None or _only_calculates(code))


def length_of(sized: Any) -> int | None:
    try:
        length = len(sized)
    except Exception:
        return None
    return length if length < _LONGEST else None
