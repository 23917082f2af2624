"""Parses durations and shares as users type them."""

import re

_UNITS = {"": 1.0, "ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_DURATION = re.compile(r"([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+)\s*(ms|s|m|h|d|)")


def parse_duration(text: str) -> float:
    """Seconds from ``90``, ``90s``, ``5m`` or ``1h``."""
    match = _DURATION.fullmatch(text.strip().lower())
    seconds = float(match[1]) * _UNITS[match[2]] if match else 0.0
    if not 0 < seconds <= 1e9:
        raise ValueError(f"{text!r} is not a duration above zero, such as 90, 90s, 5m or 1h")
    return seconds


def parse_share(text: str) -> float:
    """A fraction from ``0.1`` or ``10%``."""
    try:
        return float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        raise ValueError(f"{text!r} is not a share, such as 0.1 or 10%") from None
