"""What one check has found."""

from dataclasses import dataclass
from typing import Literal

Verdict = Literal["ok", "partly", "failed"]
"""With ``partly`` stalls are still found, but some of their explanation is missing."""


@dataclass(frozen=True)
class Result:
    topic: str
    verdict: Verdict
    what: str
    advice: str = ""
