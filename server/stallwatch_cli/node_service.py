"""Gives each job on this node that asks for one a sidecar, from outside the job."""

import os
import signal
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass

from stallwatch import _node
from stallwatch_agent.client import Client
from stallwatch_agent.errors import UserError
from stallwatch_agent.sidecar.requests import Request, open_requests
from stallwatch_agent.sidecar.settings import read_settings
from stallwatch_agent.wire.backoff import backoff_s
from stallwatch_cli.messages import tell
from stallwatch_server.text.words import printable

_SCAN_S = 0.25
_LAST_REPORTS_S = 4.0
_LIVES = 3
_STOPPING = {signal.SIGTERM, signal.SIGINT}
# A sidecar runs as the job's user, who can read its environment.
_HANDED_DOWN = (
    *("PATH", "LD_LIBRARY_PATH", "SSL_CERT_FILE", "SSL_CERT_DIR", "SLURM_CONF"),
    *("STALLWATCH_SERVER", "STALLWATCH_CA_FILE", "STALLWATCH_SHM_DIR", "STALLWATCH_LOG_FILE"),
    *(name for name in _node.JOB_SETTINGS if name.startswith("STALLWATCH_")),
)


@dataclass
class _Charge:
    job_id: str
    sidecar: subprocess.Popen[bytes] | None = None
    lives: int = 0
    due_at: float = 0.0
    failures: int = 0
    problem: str = ""

    def is_served(self) -> bool:
        return self.sidecar is not None and self.sidecar.poll() is None


class NodeService:
    def __init__(
        self, client: Client, environment: Mapping[str, str], only: Mapping[str, str]
    ) -> None:
        """It serves the jobs whose settings agree with ``only``."""
        self._client = client
        self._defaults = {name: environment[name] for name in _HANDED_DOWN if name in environment}
        self._root = _node.shared_root(environment)
        self._only = only
        self._charges: dict[str, _Charge] = {}
        self._has_served = False
        self._is_stopping = False

    def run(self, once: bool) -> None:
        for number in _STOPPING:
            signal.signal(number, self._stop)
        while not self._is_stopping:
            self._scan()
            if once and self._has_served and not self._charges:
                return
            time.sleep(_SCAN_S)
        self._wind_up()

    def _stop(self, *_: object) -> None:
        self._is_stopping = True

    def _scan(self) -> None:
        for request in open_requests(self._root):
            if self._only.items() <= request.settings.items():
                charge = _Charge(self._id_on_server(request))
                self._serve(request, self._charges.setdefault(request.folder, charge))
        for folder, charge in list(self._charges.items()):
            if not charge.is_served() and not os.path.exists(folder):
                del self._charges[folder]
                tell(f"{charge.job_id} has left this node")

    def _id_on_server(self, request: Request) -> str:
        """Add the user's id: the service claims with its own token, for users it cannot trust."""
        job_id = printable(request.settings["STALLWATCH_JOB_ID"][:256])
        is_vouched_for = request.uid == os.geteuid() or "STALLWATCH_JOB_ID" in self._only
        return job_id if is_vouched_for else f"{job_id}-u{request.uid}"

    def _serve(self, request: Request, charge: _Charge) -> None:
        if charge.is_served() or time.monotonic() < charge.due_at:
            return
        if charge.sidecar and charge.sidecar.returncode == 0:
            charge.lives = 0  # Another command has come under the same id.
        environment = {**self._defaults, **request.settings, "STALLWATCH_JOB_ID": charge.job_id}
        try:
            if charge.lives >= _LIVES:
                raise UserError(f"its sidecar has died {_LIVES} times")
            job_id = read_settings(environment).job_id
            environment["STALLWATCH_REPORT_TOKEN"] = self._client.claim(job_id).report_token
            charge.sidecar = request.start_sidecar(environment, charge.lives + 1)
        except (ValueError, OSError, UserError) as error:
            if str(error) != charge.problem:
                tell(f"{charge.job_id} is not watched: {error}")
            charge.problem, charge.failures = str(error), charge.failures + 1
            pause_s = backoff_s(charge.failures, getattr(error, "retry_after_s", 0.0))
            charge.due_at = time.monotonic() + pause_s
            return
        charge.lives, charge.problem, self._has_served = charge.lives + 1, "", True
        tell(f"watching {job_id}")

    def _wind_up(self) -> None:
        """End the sidecars. Jobs that go on keep their records for the next service."""
        deadline = time.monotonic() + _LAST_REPORTS_S
        while time.monotonic() < deadline and any(c.is_served() for c in self._charges.values()):
            time.sleep(0.05)
        for charge in self._charges.values():
            if charge.sidecar:
                charge.sidecar.kill()
                charge.sidecar.wait()
