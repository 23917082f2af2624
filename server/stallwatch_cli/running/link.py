"""Finds the job a server: a central one, its own, or that of the job's first rank."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from stallwatch_cli import local_jobs
from stallwatch_cli.client import Client, ServerError
from stallwatch_cli.errors import UserError
from stallwatch_cli.running.child import say
from stallwatch_server.headlines import Json, printable

_CLAIM_TIMEOUT_S = 3.0
_LEADER_AWAITED_S = 15.0
_SHUTDOWN_S = 30.0


@dataclass(frozen=True)
class Webhook:
    url: str | None = None
    secret: str | None = None


@dataclass
class Link:
    url: str
    """As the ranks reach it."""
    report_token: str = ""
    read_token: str = ""
    ca_file: Path | None = None
    is_embedded: bool = False
    is_reachable: bool = True
    _process: subprocess.Popen[bytes] | None = None
    _cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def client(self, timeout: float) -> Client:
        return Client(self.url, self.read_token, self.ca_file, timeout)

    def close(self) -> list[str]:
        """Let pages go out, and return the reasons of those that did not."""
        with self._cleanup:
            if self._process is None:
                return []
            try:
                answer, _ = self._process.communicate(timeout=_SHUTDOWN_S)
                return list(json.loads(answer)["undelivered"])
            except (subprocess.TimeoutExpired, OSError, ValueError, KeyError):
                self._process.kill()
                self._process.wait()
                return []

    def start_server(self, job_id: str, webhook: Webhook, **settings: object) -> None:
        """In a process of its own, so that nothing which befalls it reaches the job."""
        listener = settings.get("listen_fd")
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-m", "stallwatch_server.embedded"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener] if isinstance(listener, int) else [],
            cwd="/",
            start_new_session=True,
        )
        configuration = {
            "listen_fd": None,
            "upstream": None,
            "job_id": job_id,
            "url": self.url,
            "report_token": self.report_token,
            "read_token": self.read_token,
            "webhook": webhook.url,
            "webhook_secret": webhook.secret,
            **settings,
        }
        assert self._process.stdin is not None
        self._process.stdin.write(json.dumps(configuration).encode() + b"\n")
        self._process.stdin.flush()


def _listen(address: str) -> socket.socket:
    host, colon, port = address.rpartition(":")
    if not colon or address.endswith("]"):
        host, port = ("", address) if address.isdigit() else (address, "0")
    if not (port.isascii() and port.isdigit() and int(port) < 65536):
        raise UserError(f"--listen takes HOST or HOST:PORT, not {printable(address)!r}")
    host = host.strip("[]") or "127.0.0.1"
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, int(port)), family=family, backlog=4096)
    except (OSError, UnicodeError, TypeError) as error:
        raise UserError(f"--listen: cannot listen on {printable(address)}: {error}") from None


def _advertised(listener: socket.socket, advertise: str | None) -> str:
    host, port = listener.getsockname()[:2]
    if advertise is None:
        host = socket.gethostname() if host in ("0.0.0.0", "::") else host
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    try:
        parts = urlsplit(f"http://{advertise}")
        if parts.hostname and parts.netloc == advertise and "@" not in advertise:
            return f"http://{advertise}" if parts.port else f"http://{advertise}:{port}"
    except ValueError:
        pass
    raise UserError(f"--advertise takes HOST or HOST:PORT, not {printable(advertise)!r}")


def embed(job_id: str, webhook: Webhook, listen: str, advertise: str | None) -> Link:
    # The socket listens before the server has started, so the job need not wait for it.
    with _listen(listen) as listener:
        # Cluster nodes are shared, so even loopback needs a token.
        tokens = secrets.token_urlsafe(24), secrets.token_urlsafe(24)
        link = Link(_advertised(listener, advertise), *tokens, is_embedded=True)
        link.start_server(job_id, webhook, listen_fd=listener.fileno())
    info: Json = {
        "url": link.url,
        "report_token": link.report_token,
        "read_token": link.read_token,
        "pid": os.getpid(),
        "host": os.uname().nodename,
    }
    with contextlib.suppress(OSError):
        local_jobs.publish_server(job_id, info)
        link._cleanup.callback(local_jobs.withdraw_server, job_id)
    return link


def follow_leader(job_id: str) -> Link | None:
    """The first rank's ``run`` says where its server is, in the user's home folder."""
    deadline = time.monotonic() + _LEADER_AWAITED_S
    while not (info := local_jobs.read_server(job_id)):
        if time.monotonic() > deadline:
            return None
        time.sleep(0.05)
    return Link(info["url"], info["report_token"], info["read_token"], is_embedded=True)


def central(job_id: str, server: str, token: str | None, ca_file: Path | None, leads: bool) -> Link:
    client = Client(server, token, ca_file, _CLAIM_TIMEOUT_S)
    link = Link(client.url, ca_file=ca_file)
    try:
        tokens = client.job_tokens(job_id)
        link.report_token = str(tokens.get("report_token") or "")
        link.read_token = str(tokens.get("read_token") or "")
    except ServerError as error:
        link.is_reachable = False
        if leads:
            say(f"stallwatch: {error}. The job runs all the same, unwatched until that changes.")
    return link


def relay(link: Link, job_id: str, webhook: Webhook) -> None:
    """A central server fetches no URL on a job's word, so its webhook is served from here."""
    ca_file = link.ca_file and str(link.ca_file.resolve())
    upstream = {"url": link.url, "token": link.read_token, "ca_file": ca_file}
    link.start_server(job_id, webhook, upstream=upstream)
