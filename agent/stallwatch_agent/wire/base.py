"""The base class and bounded field types that every part of the report shares."""

from typing import Annotated

import msgspec
from msgspec import Meta

MAX_RANKS = 2**20
MAX_NAME = 256
MAX_TEXT = 1024

Name = Annotated[str, Meta(max_length=MAX_NAME)]
Text = Annotated[str, Meta(max_length=MAX_TEXT)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
RankNumber = Annotated[int, Meta(ge=0, lt=MAX_RANKS)]
WorldSize = Annotated[int, Meta(ge=1, le=MAX_RANKS)]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]


class Struct(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Defaults stay off the wire and unknown fields are ignored, so versions can mix.

    ``None`` always means "not observed", never "none".
    """


def clip(text: str, limit: int = MAX_NAME) -> str:
    """Make text from a job fit a field, whatever its length or encoding."""
    text = text.encode("utf-8", "replace").decode()
    return text if len(text) <= limit else text[: limit - 1] + "…"
