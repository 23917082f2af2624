"""``stallwatch run``"""

import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from stallwatch_cli.errors import UserError
from stallwatch_cli.options import is_disabled, is_flag, secret_in, variable_for
from stallwatch_cli.running import arguments, child, session
from stallwatch_cli.running.arguments import Option
from stallwatch_cli.running.plan import Plan, Webhook, without_secrets
from stallwatch_server.text.words import printable

_PURPOSE = """Run a command unchanged and say why, if it stalls.
It exits with the command's status, or with 124 where it was told to end a stalled job."""
_FOR_SIDECARS = {
    "job": Option("NAME", "The job's name; by default its script's."),
    "stall-after": Option("DURATION", "Page when a rank idles this long (60s)."),
    "busy-after": Option("DURATION", "Page when it works this long with no step (30m)."),
    "imbalance": Option("SHARE", "Page on a shard this far above the median (10%)."),
    "straggler-cost": Option("SHARE", "Page on a straggler that costs this much (25%)."),
    "on-stall": Option("notify|kill|restart|requeue", "What to do about a stall."),
    "act-after": Option("DURATION|never", "Act on an unproven stall after this (5 x stall-after)."),
    "on-exit-hang": Option("notify|finish", "What to do when a finished job won't exit."),
    "grace": Option("DURATION", "Between SIGTERM and SIGKILL (10s)."),
    "max-restarts": Option("N", "After this many, a stall ends the job (3)."),
}
_OPTIONS = {
    **_FOR_SIDECARS,
    "webhook": Option("URL", "Send pages here."),
    "webhook-file": Option("FILE", "A file that holds that URL."),
    "webhook-secret": Option("KEY", "Sign pages with it."),
    "webhook-secret-file": Option("FILE", "A file that holds that key."),
    "save": Option("FILE", "Keep the diagnosis here, as JSON."),
    "progress": Option("REGEX", "Take the step counter from matching output."),
    "server": Option("URL", "The central server."),
    "token": Option("TOKEN", "Your token; prefer --token-file."),
    "token-file": Option("FILE", "A file that holds your token."),
    "ca-file": Option("FILE", "Who signed the server's certificate."),
    "listen": Option("HOST[:PORT]", "Where the embedded server listens (loopback, for one node)."),
    "advertise": Option("HOST[:PORT]", "Its address as other nodes reach it."),
}


def _webhook(given: dict[str, str]) -> Webhook:
    def secret(name: str) -> str | None:
        text, file = given.get(name), given.get(f"{name}-file")
        if text and file and is_flag(name, text) == is_flag(f"{name}-file", file):
            raise UserError(f"pass --{name} or --{name}-file, not both")
        return secret_in(name, text, file)

    return Webhook(_checked_webhook(secret("webhook")), secret("webhook-secret"))


def _checked_webhook(url: str | None) -> str | None:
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


def _pattern(text: str | None) -> re.Pattern[str] | None:
    try:
        return re.compile(text) if text else None
    except (re.error, RecursionError, OverflowError) as error:
        raise UserError(f"--progress is no regular expression: {error}") from None


def _writable(path: Path | None) -> Path | None:
    if path is not None and (path.is_dir() or not os.access(path.absolute().parent, os.W_OK)):
        raise UserError(f"--save: cannot write a file at {printable(str(path))}")
    return path and path.absolute()


def _restarts(text: str) -> str:
    if not re.fullmatch(r"\+?[0-9]{1,9}", text.strip()):
        raise UserError(f"--max-restarts takes a number that is not negative: {printable(text)!r}")
    return str(int(text))


def _plan(given: dict[str, str], command: list[str]) -> Plan:
    if "max-restarts" in given:
        given["max-restarts"] = _restarts(given["max-restarts"])
    paths = {name: Path(given[name]) for name in ("ca-file", "save") if name in given}
    return Plan(
        command,
        {variable_for(name): given[name] for name in _FOR_SIDECARS if name in given},
        server=given.get("server"),
        token=secret_in("token", given.get("token"), given.get("token-file")),
        ca_file=paths.get("ca-file"),
        webhook=_webhook(given),
        listen=given.get("listen"),
        advertise=given.get("advertise"),
        save=_writable(paths.get("save")),
        progress=_pattern(given.get("progress")),
        flags=frozenset(name for name in given if is_flag(name, given[name])),
    )


def app(words: list[str], prog_name: str) -> None:
    try:
        given, command = arguments.parse(words, _OPTIONS)
    except arguments.HelpWanted:
        print(f"Usage: {prog_name} [OPTIONS] -- COMMAND...\n\n{_PURPOSE}\n")
        print(f"Options:\n{arguments.describe(_OPTIONS)}")
        return
    if not command:
        raise UserError("say what to run: stallwatch run -- mpiexec -n 4 python train.py")
    if is_disabled():
        child.become(command, without_secrets(child.original_environment()))
    session.run(_plan(given, command))
