"""Mistakes that a user can mend."""

from collections.abc import Iterable


class UserError(Exception):
    """Shown as one message, without a traceback. Say what is wrong, then what to do."""


def did_you_mean(word: str, known: Iterable[str], otherwise_see: str) -> str:
    import difflib  # Only a mistake should pay for loading it.

    close = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"See {otherwise_see}."
