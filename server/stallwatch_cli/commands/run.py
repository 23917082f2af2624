"""``stallwatch run``"""

import os
import re
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from stallwatch_cli.client import read_token
from stallwatch_cli.errors import UserError
from stallwatch_cli.running import child, link, session
from stallwatch_cli.server_options import (
    CaFile,
    Server,
    Token,
    TokenFile,
    command,
    is_disabled,
    option,
)
from stallwatch_server.headlines import printable
from stallwatch_server.textfiles import read_secret

app = command()

Text = str | None


def _secret(flag: str, given: Text, file: Path | None) -> Text:
    if given and file:
        raise UserError(f"pass --{flag} or --{flag}-file, not both")
    try:
        return read_secret(file) if file else given or None
    except ValueError as error:
        raise UserError(f"--{flag}-file: {printable(str(error))}") from None


def _checked_webhook(url: Text) -> Text:
    """The error leaves the URL out, since it is often a secret."""
    try:
        parts = urlsplit(url or "")
        if url is None or (
            parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        ):
            return url
    except ValueError:
        pass
    raise UserError("--webhook takes a URL that starts with http:// or https://")


def _pattern(text: Text) -> re.Pattern[str] | None:
    try:
        return re.compile(text) if text else None
    except (re.error, RecursionError, OverflowError) as error:
        raise UserError(f"--progress is no regular expression: {error}") from None


def _writable(path: Path | None) -> Path | None:
    if path is not None and (path.is_dir() or not os.access(path.absolute().parent, os.W_OK)):
        raise UserError(f"--save: cannot write a file at {printable(str(path))}")
    return path and path.absolute()


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    words: Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND...")] = None,
    job: Annotated[Text, option("job", "The job's name; by default its script's.", "NAME")] = None,
    webhook: Annotated[Text, option("webhook", "Send pages here.", "URL")] = None,
    webhook_file: Annotated[
        Path | None, option("webhook-file", "A file that holds that URL.", "FILE")
    ] = None,
    webhook_secret: Annotated[Text, option("webhook-secret", "Sign pages with it.", "KEY")] = None,
    webhook_secret_file: Annotated[
        Path | None, option("webhook-secret-file", "A file that holds that key.", "FILE")
    ] = None,
    save: Annotated[
        Path | None, option("save", "Keep the diagnosis here, as JSON.", "FILE")
    ] = None,
    progress: Annotated[
        Text, option("progress", "Take the step counter from matching output.", "REGEX")
    ] = None,
    stall_after: Annotated[
        Text, option("stall-after", "Page when a rank idles this long (60s).", "DURATION")
    ] = None,
    busy_after: Annotated[
        Text, option("busy-after", "Page when it works this long with no step (30m).", "DURATION")
    ] = None,
    imbalance: Annotated[
        Text, option("imbalance", "Page on a shard this far above the median (10%).", "SHARE")
    ] = None,
    straggler_cost: Annotated[
        Text, option("straggler-cost", "Page on a straggler that costs this much (25%).", "SHARE")
    ] = None,
    on_stall: Annotated[
        Text, option("on-stall", "What to do once a stall pages.", "notify|kill|restart|requeue")
    ] = None,
    on_exit_hang: Annotated[
        Text, option("on-exit-hang", "What to do when a finished job won't exit.", "notify|finish")
    ] = None,
    grace: Annotated[
        Text, option("grace", "Between SIGTERM and SIGKILL (10s).", "DURATION")
    ] = None,
    max_restarts: Annotated[
        int | None, option("max-restarts", "After this many, a stall ends the job (3).", "N")
    ] = None,
    server: Server = None,
    token: Token = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
    listen: Annotated[
        Text,
        option(
            "listen", "Where the embedded server listens (loopback, for one node).", "HOST[:PORT]"
        ),
    ] = None,
    advertise: Annotated[
        Text, option("advertise", "Its address as other nodes reach it.", "HOST[:PORT]")
    ] = None,
) -> None:
    """Run a command unchanged and say why, if it stalls.

    It exits with the command's status, or with 124 where it was told to end a stalled job.
    """
    if not words:
        raise UserError("say what to run: stallwatch run -- mpiexec -n 4 python train.py")
    if is_disabled():
        child.become(words, child.original_environment())
    if max_restarts is not None and max_restarts < 0:
        raise UserError("--max-restarts cannot be negative")
    chosen = {
        "JOB": job,
        "STALL_AFTER": stall_after,
        "BUSY_AFTER": busy_after,
        "IMBALANCE": imbalance,
        "STRAGGLER_COST": straggler_cost,
        "ON_STALL": on_stall,
        "ON_EXIT_HANG": on_exit_hang,
        "GRACE": grace,
        "MAX_RESTARTS": max_restarts,
    }
    session.run(
        session.Plan(
            words,
            {f"STALLWATCH_{key}": str(value) for key, value in chosen.items() if value is not None},
            server=server,
            token=read_token(token, token_file),
            ca_file=ca_file,
            webhook=link.Webhook(
                _checked_webhook(_secret("webhook", webhook, webhook_file)),
                _secret("webhook-secret", webhook_secret, webhook_secret_file),
            ),
            listen=listen,
            advertise=advertise,
            save=_writable(save),
            progress=_pattern(progress),
        )
    )
