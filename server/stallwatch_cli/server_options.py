"""The options with which commands find a server, and the settings with which they run one."""

import os
from pathlib import Path
from typing import Annotated

import typer

from stallwatch_agent.wire.durations import parse_duration
from stallwatch_cli.client import DEFAULT_SERVER, Client, read_token
from stallwatch_cli.errors import UserError


def option(name: str, purpose: str, metavar: str | None = None) -> typer.models.OptionInfo:
    variable = f"STALLWATCH_{name.upper().replace('-', '_')}"
    made: typer.models.OptionInfo = typer.Option(
        f"--{name}", envvar=variable, help=purpose, metavar=metavar, show_default=False
    )
    return made


def command() -> typer.Typer:
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


Server = Annotated[str | None, option("server", "The central server.", "URL")]
Token = Annotated[str | None, option("token", "Your token; prefer --token-file.", "TOKEN")]
TokenFile = Annotated[Path | None, option("token-file", "A file that holds your token.", "FILE")]
CaFile = Annotated[Path | None, option("ca-file", "Who signed the server's certificate.", "FILE")]
AsJson = Annotated[bool, option("json", "Print JSON.")]
Config = Annotated[Path | None, option("config", "The server's settings, in TOML.", "FILE")]


def connect(
    server: str | None, token: str | None, token_file: Path | None, ca_file: Path | None
) -> Client:
    return Client(server or DEFAULT_SERVER, read_token(token, token_file), ca_file)


def is_disabled() -> bool:
    return os.environ.get("STALLWATCH_DISABLE", "").lower() not in ("", "0", "false", "no")


def seconds_in(flag: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise UserError(f"{flag}: {error}") from None
