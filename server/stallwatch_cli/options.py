"""What options mean, whichever parser has read them."""

import os
from pathlib import Path

from stallwatch_agent.wire.quantities import parse_duration
from stallwatch_cli.errors import UserError
from stallwatch_server.text.files import read_secret
from stallwatch_server.text.words import printable


def variable_for(option: str) -> str:
    return f"STALLWATCH_{option.upper().replace('-', '_')}"


def is_disabled() -> bool:
    return os.environ.get("STALLWATCH_DISABLE", "").lower() not in ("", "0", "false", "no")


def is_flag(option: str, value: Path | str | None) -> bool:
    """Whether the value came from the command line: parsers fall back on the variable."""
    preset = os.environ.get(variable_for(option))
    return value is not None and (not preset or type(value)(preset) != value)


def secret_in(option: str, given: str | None, file: Path | str | None) -> str | None:
    """The value of ``--OPTION``, or else of ``--OPTION-file``. A flag overrides a variable."""
    if is_flag(f"{option}-file", file) and not is_flag(option, given):
        given = None
    try:
        return given or (read_secret(Path(file)) if file else None)
    except ValueError as error:
        raise UserError(f"--{option}-file: {printable(str(error))}") from None


def seconds_in(flag: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise UserError(f"{flag}: {error}") from None
