"""Reads ``run``'s command line. Typer would take longer to load than all else that a job awaits."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stallwatch_cli.errors import UserError, did_you_mean
from stallwatch_cli.options import variable_for
from stallwatch_server.text.words import printable


class Option(NamedTuple):
    """Each takes a value, and has a variable."""

    metavar: str
    purpose: str


class HelpWanted(Exception):
    pass


def parse(words: Sequence[str], options: Mapping[str, Option]) -> tuple[dict[str, str], list[str]]:
    """The options that are set, and the command, which starts after ``--`` or the last option."""
    values = {name: text for name in options if (text := os.environ.get(variable_for(name)))}
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        flag, equals, value = rest.pop(0).partition("=")
        if flag == "--" and not equals:
            break
        if flag in ("-h", "--help"):
            raise HelpWanted
        name = flag.removeprefix("--")
        if name not in options:
            hint = did_you_mean(flag, [f"--{each}" for each in options], "stallwatch run --help")
            raise UserError(f"run has no option {printable(flag)}. {hint}")
        if not (equals or rest):
            raise UserError(f"{flag} needs a value: {flag} {options[name].metavar}")
        values[name] = value if equals else rest.pop(0)
    return values, rest


def describe(options: Mapping[str, Option]) -> str:
    return "\n".join(
        f"  --{name} {option.metavar}  [env var: {variable_for(name)}]\n      {option.purpose}"
        for name, option in options.items()
    )
