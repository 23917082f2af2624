"""The options with which commands find a server, and the settings with which they run one."""

from pathlib import Path
from typing import Annotated

import typer

from stallwatch_cli.client import DEFAULT_SERVER, Client
from stallwatch_cli.options import secret_in, variable_for


def option(name: str, purpose: str, metavar: str | None = None) -> typer.models.OptionInfo:
    made: typer.models.OptionInfo = typer.Option(
        f"--{name}", envvar=variable_for(name), help=purpose, metavar=metavar, show_default=False
    )
    return made


def target(name: str, purpose: str, metavar: str | None = None) -> object:
    """It says what a command acts on, so it has no variable, which would do that unasked."""
    flag = option(name, purpose, metavar)
    flag.envvar = None
    return flag


def setting(name: str, purpose: str, metavar: str | None = None) -> object:
    """``load_settings`` reads the variable itself, so that an error names where a value was set."""
    flag = option(name, "", metavar)
    flag.help, flag.envvar = f"{purpose}  [env var: {flag.envvar}]", None
    return flag


def command() -> typer.Typer:
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


Text = str | None
Server = Annotated[str | None, option("server", "The central server.", "URL")]
Token = Annotated[str | None, option("token", "Your token; prefer --token-file.", "TOKEN")]
TokenFile = Annotated[Path | None, option("token-file", "A file that holds your token.", "FILE")]
CaFile = Annotated[Path | None, option("ca-file", "Who signed the server's certificate.", "FILE")]
AsJson = Annotated[bool, option("json", "Print JSON.")]
Save = Annotated[Path | None, option("save", "Also write the document here.", "FILE")]
Config = Annotated[Path | None, option("config", "The server's settings, in TOML.", "FILE")]


def connect(
    server: str | None, token: str | None, token_file: Path | None, ca_file: Path | None
) -> Client:
    return Client(server or DEFAULT_SERVER, secret_in("token", token, token_file), ca_file)
