"""``stallwatch notify-test``"""

import asyncio
import getpass
import os
from typing import Annotated

import typer

from stallwatch_agent.errors import UserError
from stallwatch_cli.server_options import Config, option, with_flags
from stallwatch_server.config.loading import load_settings, setting_flags
from stallwatch_server.paging.registry import make_receivers
from stallwatch_server.paging.trial import send_trial
from stallwatch_server.text.words import printable


@with_flags({name: flag for name, flag in setting_flags().items() if "webhook" in name}, dict)
def app(
    flags: dict[str, object],
    receiver: Annotated[str | None, typer.Argument(help="Default: every receiver.")] = None,
    config: Config = None,
    user: Annotated[str, option("user", "The test job's owner. Default: you.", "NAME")] = "",
) -> None:
    """Send a test page and its resolution from this host, with the server's settings."""
    receivers = make_receivers(load_settings(config, os.environ, flags))
    if not receivers:
        raise UserError("there is no receiver to test: pass --webhook URL or --config FILE")
    if receiver is not None:
        if receiver not in receivers:
            raise UserError(f"there is no receiver {receiver}. Choose from {', '.join(receivers)}.")
        receivers = {receiver: receivers[receiver]}
    errors = asyncio.run(send_trial(receivers, user or getpass.getuser()))
    for name, failure in errors.items():
        print(printable(f"{name}: {f'failed: {failure}' if failure else 'paged, and resolved'}"))
    if any(errors.values()):
        raise typer.Exit(1)
