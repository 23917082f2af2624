"""Finds the job a server: a central one, its own, or that of the job's first rank."""

import contextlib
import fcntl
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
from stallwatch_cli.running import addresses
from stallwatch_cli.running.child import say
from stallwatch_server.headlines import Json

_CLAIM_TIMEOUT_S = 3.0
_LEADER_AWAITED_S = 15.0
_SHUTDOWN_S = 30.0


class NoLeader(Exception):
    """Says why, and what to do."""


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

    def address(self) -> tuple[str, int]:
        parts = urlsplit(self.url)
        return parts.hostname or "", parts.port or 80

    def is_loopback(self) -> bool:
        return addresses.is_loopback(self.address()[0])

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


def embed(
    job_id: str,
    webhook: Webhook,
    listen: str | None,
    advertise: str | None,
    hosts: list[str] | None,
) -> Link:
    """``hosts`` is ``None`` for a job that is not known to leave this node."""
    default_host = "127.0.0.1" if hosts is None and advertise is None else "0.0.0.0"
    # The socket listens before the server has started, so the job need not wait for it.
    with addresses.listen_on(listen, default_host) as listener:
        # Cluster nodes are shared, so even loopback needs a token.
        tokens = secrets.token_urlsafe(24), secrets.token_urlsafe(24)
        url = addresses.advertised_url(listener, advertise, hosts or [])
        link = Link(url, *tokens, is_embedded=True)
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


def wins_lead(job_id: str) -> bool:
    """The first to ask does, until it exits. So does each whose home folder is its own."""
    try:
        local_jobs.folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        path = local_jobs.folder() / f"{job_id}.lead"
        lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def follow_leader(job_id: str) -> Link:
    """The first rank's ``run`` says where its server is, in the user's home folder."""
    deadline = time.monotonic() + _LEADER_AWAITED_S
    problem = "it found no server of the job's. Share the home folder, or pass --server"
    while time.monotonic() < deadline:
        if info := local_jobs.read_server(job_id):
            link = Link(info["url"], info["report_token"], info["read_token"], is_embedded=True)
            if link.is_loopback() and info["host"] != os.uname().nodename:
                raise NoLeader(
                    "the job's server is on another node's loopback. Pass --listen 0.0.0.0"
                )
            try:
                # A run that was killed leaves its address behind, and a requeued job keeps its id.
                socket.create_connection(link.address(), _CLAIM_TIMEOUT_S).close()
                return link
            except OSError as error:
                problem = f"it cannot reach {link.url} ({error}). Pass --advertise, or --server"
        time.sleep(0.1)
    raise NoLeader(problem)


def central(job_id: str, server: str, token: str | None, ca_file: Path | None, leads: bool) -> Link:
    client = Client(server, token, ca_file, _CLAIM_TIMEOUT_S)
    link = Link(client.url, ca_file=ca_file)
    if leads:
        link._cleanup.callback(local_jobs.withdraw_server, job_id)
    try:
        tokens = client.job_tokens(job_id)
        link.report_token = str(tokens.get("report_token") or "")
        link.read_token = str(tokens.get("read_token") or "")
    except ServerError as error:
        link.is_reachable = False
        if error.may_pass:
            link.report_token, link.read_token = client.promise_tokens(job_id)
        if leads:
            until = " until that changes" if error.may_pass else ""
            say(f"stallwatch: {error}. The job runs all the same, unwatched{until}.")
    return link


def relay(link: Link, job_id: str, webhook: Webhook) -> None:
    """A central server fetches no URL on a job's word, so its webhook is served from here."""
    ca_file = link.ca_file and str(link.ca_file.resolve())
    upstream = {"url": link.url, "token": link.read_token, "ca_file": ca_file}
    link.start_server(job_id, webhook, upstream=upstream)
