"""A job's link to its server, and its own server: started here, or by the job's first rank."""

import contextlib
import fcntl
import json
import os
import secrets
import select
import socket
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from stallwatch_cli import local_jobs
from stallwatch_cli.running import addresses
from stallwatch_cli.running.plan import Plan
from stallwatch_server.document import saved
from stallwatch_server.document.headlines import Json

CONNECT_TIMEOUT_S = 3.0
_LEADER_AWAITED_S = 15.0
_ANSWER_AWAITED_S = 30.0


class NoLeader(Exception):
    """Says why, and what to do."""


class Pages(NamedTuple):
    undelivered: tuple[str, ...] = ()
    """Why they have not arrived."""
    is_retrying: bool = False


@dataclass
class Link:
    url: str
    """As the ranks reach it."""
    report_token: str = ""
    read_token: str = ""
    lease_secret: str = ""
    """It keeps the report token good, and never reaches the ranks."""
    ca_file: Path | None = None
    is_embedded: bool = False
    is_reachable: bool = True
    _process: subprocess.Popen[bytes] | None = None
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def address(self) -> tuple[str, int]:
        parts = urlsplit(self.url)
        return parts.hostname or "", parts.port or 80

    def is_loopback(self) -> bool:
        return addresses.is_loopback(self.address()[0])

    def pages(self, is_leaving: bool = False) -> Pages:
        """Ask the job's own server, which answers once each page has been tried."""
        process = self._process
        if process is None or process.stdin is None or process.stdout is None:
            return Pages()
        try:
            process.stdin.write(json.dumps({"is_leaving": is_leaving}).encode() + b"\n")
            process.stdin.flush()
            if select.select([process.stdout], [], [], _ANSWER_AWAITED_S)[0]:
                answer = json.loads(process.stdout.readline())
                return Pages(tuple(answer["undelivered"]), answer["is_retrying"])
        except (OSError, ValueError, KeyError):
            pass
        process.kill()
        self._process = None
        return Pages()

    def close(self) -> Pages:
        """A server that is still retrying goes on by itself."""
        with self.cleanup:
            pages = self.pages(is_leaving=True)
            if self._process is not None and not pages.is_retrying:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(_ANSWER_AWAITED_S)
            return pages

    def start_server(self, job_id: str, plan: Plan, **settings: object) -> int:
        """In a process of its own, so that nothing which befalls it reaches the job."""
        listener = settings.get("listen_fd")
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-m", "stallwatch_server.app.embedded"],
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
            "webhook": plan.webhook.url,
            "webhook_secret": plan.webhook.secret,
            "save": plan.save and str(plan.save),
            **settings,
        }
        assert self._process.stdin is not None
        self._process.stdin.write(json.dumps(configuration).encode() + b"\n")
        self._process.stdin.flush()
        return self._process.pid


def embed(job_id: str, plan: Plan, hosts: list[str] | None) -> Link:
    """``hosts`` is ``None`` for a job that is not known to leave this node."""
    default_host = "127.0.0.1" if hosts is None and plan.advertise is None else "0.0.0.0"
    # The socket listens before the server has started, so the job need not wait for it.
    with addresses.listen_on(plan.listen, default_host) as listener:
        # Cluster nodes are shared, so even loopback needs a token.
        tokens = secrets.token_urlsafe(24), secrets.token_urlsafe(24)
        url = addresses.advertised_url(listener, plan.advertise, hosts or [])
        link = Link(url, *tokens, is_embedded=True)
        pid = link.start_server(job_id, plan, listen_fd=listener.fileno())
    info: Json = {
        "url": link.url,
        "report_token": link.report_token,
        "read_token": link.read_token,
        "pid": pid,
        "host": os.uname().nodename,
    }
    with contextlib.suppress(OSError):
        local_jobs.publish_server(job_id, info)
        link.cleanup.callback(local_jobs.withdraw_server, job_id)
    return link


def wins_lead(job_id: str) -> bool:
    """The first to ask does, until it exits. So does each whose home folder is its own."""
    try:
        saved.folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        path = saved.folder() / f"{job_id}.lead"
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
                socket.create_connection(link.address(), CONNECT_TIMEOUT_S).close()
                return link
            except OSError as error:
                problem = f"it cannot reach {link.url} ({error}). Pass --advertise, or --server"
        time.sleep(0.1)
    raise NoLeader(problem)
