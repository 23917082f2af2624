"""A real ``stallwatch serve`` in a process of its own."""

import os
import re
import signal
import socket
import struct
import subprocess

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from tests.support.tools import STALLWATCH, wait_for


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def clean_environment(folder, **more):
    """Without the user's own settings, jobs and proxies."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("STALLWATCH_") and not name.lower().endswith("_proxy")
    }
    return kept | {"XDG_STATE_HOME": str(folder / "state")} | more


def command(folder, *arguments, **variables):
    """Run a ``stallwatch`` command to its end. None may show a traceback."""
    done = subprocess.run(
        [STALLWATCH, *map(str, arguments)],
        env=clean_environment(folder, **variables),
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


class Server:
    def __init__(
        self,
        folder,
        config="",
        *,
        host="127.0.0.1",
        port=0,
        token=None,
        verify=True,
        prefix=(),
        **variables,
    ):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.host = host
        self.port = port
        self.token = token
        self.url = None
        self.process = None
        self.config = folder / "stallwatch.toml"
        self.config.write_text(config)
        self._prefix = prefix
        self._variables = variables
        self._log = folder / "server.log"
        self._log.touch()
        self._logged_before = 0
        self._http = httpx2.Client(trust_env=False, timeout=60, verify=verify)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        self._http.close()

    def launch(self):
        """Without waiting for it."""
        self._logged_before = len(self.log())
        arguments = ["--config", self.config, "--data-dir", self.folder / "data"]
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                [
                    *self._prefix,
                    STALLWATCH,
                    "serve",
                    "--listen",
                    f"{self.host}:{self.port}",
                    *arguments,
                ],
                env=clean_environment(self.folder, **self._variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def start(self):
        self.launch()
        return self.await_start()

    def announced_url(self):
        """``None`` while it starts."""
        found = re.search(r"listening on (\S+)\n", self.log()[self._logged_before :])
        return found and found[1]

    def await_start(self):
        def announced():
            assert self.process.poll() is None, self.log()
            return self.announced_url()

        try:
            self.url = wait_for(announced, self.log)
        except BaseException:
            self.kill()
            raise
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def log(self):
        return self._log.read_text()

    def request(self, method, path, token=..., headers=None, **options):
        token = self.token if token is ... else token
        credentials = {"Authorization": f"Bearer {token}"} if token else {}
        headers = credentials | (headers or {})
        return self._http.request(method, self.url + path, headers=headers, **options)

    def get(self, path, token=..., **query):
        response = self.request("GET", path, token, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def incidents(self, job_id):
        return self.get("/api/v1/incidents", job=job_id)["incidents"]

    def metrics(self, token=..., prefix=""):
        lines = self.request("GET", "/metrics", token).text.split("\n")
        text = "\n".join(line for line in lines if line.startswith(prefix))
        return [one for family in text_string_to_metric_families(text) for one in family.samples]

    def metric(self, name, **labels):
        """The sum of the series that have those labels."""
        name = f"stallwatch_{name}"
        samples = [sample for sample in self.metrics(prefix=name) if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def await_diagnoses(self, count=5):
        """For showing that something does not happen."""
        goal = self.metric("diagnoses_total") + count
        wait_for(lambda: self.metric("diagnoses_total") >= goal, "more passes of diagnosis")

    def await_storage(self):
        """Until nothing waits to be sent or written."""
        waiting = ("outbox_messages", "database_backlog_rows")
        wait_for(lambda: not any(map(self.metric, waiting)), "the outbox and the backlog to empty")


_SHIFTED_CLOCKS = """
import mmap, os, struct, time

with open(os.path.join(os.path.dirname(__file__), "shifts"), "r+b") as file:
    shifts = mmap.mmap(file.fileno(), 0)
wall, monotonic = time.time, time.monotonic
time.time = lambda: wall() + struct.unpack("dd", shifts)[0]
time.time_ns = lambda: int(time.time() * 1e9)
time.monotonic = lambda: monotonic() + struct.unpack("dd", shifts)[1]
"""


class ShiftableServer(Server):
    """Its wall clock and its monotonic clock can be set off."""

    def __init__(self, folder, config):
        super().__init__(folder, config, PYTHONPATH=str(folder))
        (folder / "sitecustomize.py").write_text(_SHIFTED_CLOCKS)
        (folder / "shifts").write_bytes(bytes(16))

    def shift(self, wall, monotonic=0):
        with open(self.folder / "shifts", "r+b") as file:
            file.write(struct.pack("dd", wall, monotonic))

    def freeze_for(self, seconds):
        self.process.send_signal(signal.SIGSTOP)
        self.shift(seconds, seconds)
        self.process.send_signal(signal.SIGCONT)
        wait_for(lambda: "s behind" in self.log(), "the server to notice")
