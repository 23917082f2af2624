"""``stallwatch notify-test``"""

import asyncio
import getpass
import os
from typing import Annotated

import typer

from stallwatch_cli.errors import UserError
from stallwatch_cli.server_options import Config, Text, command, option, setting
from stallwatch_server.config.errors import SetupError
from stallwatch_server.config.loading import load_settings
from stallwatch_server.paging.receiver import make_receivers
from stallwatch_server.paging.trial import send_trial
from stallwatch_server.text.words import printable

app = command()


@app.command()
def notify_test(
    receiver: Annotated[str | None, typer.Argument(help="Default: every receiver.")] = None,
    config: Config = None,
    webhook: Annotated[Text, setting("webhook", "Post the page here.", "URL")] = None,
    webhook_file: Annotated[Text, setting("webhook-file", "The same, in a file.", "FILE")] = None,
    webhook_secret_file: Annotated[
        Text, setting("webhook-secret-file", "Sign the webhook with this secret.", "FILE")
    ] = None,
    user: Annotated[Text, option("user", "The test job's owner. Default: you.", "NAME")] = None,
) -> None:
    """Send a test page and its resolution from this host, with the server's settings."""
    flags = {
        "webhook": webhook,
        "webhook_file": webhook_file,
        "webhook_secret_file": webhook_secret_file,
    }
    try:
        receivers = make_receivers(load_settings(config, os.environ, flags))
    except SetupError as error:
        raise UserError(str(error)) from None
    if not receivers:
        raise UserError("there is no receiver to test: pass --webhook URL or --config FILE")
    if receiver is not None:
        if receiver not in receivers:
            known = ", ".join(receivers)
            raise UserError(f"there is no receiver {printable(receiver)}. Choose from: {known}.")
        receivers = {receiver: receivers[receiver]}
    errors = asyncio.run(send_trial(receivers, user or getpass.getuser()))
    for name, failure in errors.items():
        print(printable(f"{name}: {f'failed: {failure}' if failure else 'paged, and resolved'}"))
    if any(errors.values()):
        raise typer.Exit(1)
