"""Real jobs under ``stallwatch run``, with a webhook and a saved document to look at."""

import contextlib
import json
import math
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil

from stallwatch._node import folder_name
from tests.support import simulated_gpu
from tests.support.receivers import Inbox
from tests.support.tools import BIN, ROOT, STALLWATCH, program, tool_environment, wait_for

JOBS = ROOT / "tests/scenarios/jobs"
LIBRARY = ROOT / "tests/scenarios/library/site-packages"
_MARK = "TEST_JOB_MARK"
_QUIET_AND_LOCAL = {
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "PYTHONUNBUFFERED": "1",
}
SIMULATED_GPUS = {
    "torch-simulated": {},
    "torch-simulated-2.15": {"SIMULATED_TORCH": "2.15"},
    "torch-simulated-2.5": {"SIMULATED_TORCH": "2.5"},
    "torch-simulated-blocking": {"SIMULATED_TORCH": "2.6", "TORCH_NCCL_BLOCKING_WAIT": "1"},
    "torch-simulated-unrecorded": {"TORCH_NCCL_TRACE_BUFFER_SIZE": "0"},
}
TORCH_PYTHON = os.environ.get("TEST_TORCH_PYTHON", sys.executable)
"""Runs the jobs on the simulated device, so that other versions of torch can be tried."""
# Ray lowers its workers' priority, so on a busy machine they would take minutes to start.
RAY = {
    "RAY_worker_niceness": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_AUTH_MODE": "disabled",
}
_TORCHRUN = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
_HOROVOD_MPI = {"UCX_TLS": "self,sm", "FI_TCP_IFACE": "lo", "HYDRA_IFACE": "lo"}


@dataclass(frozen=True)
class Launch:
    command: list[str]
    """All but the script."""
    variables: dict[str, str]


def _in_environment(name, *command, **variables):
    folder = tool_environment(name) / "bin"
    variables["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
    return Launch([str(folder / command[0]), *command[1:], str(folder / "python")], variables)


def _by_hand(python, ranks):
    """No variable that a launcher would set tells the processes apart."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        variables = {"PORT": str(free.getsockname()[1]), "PROCESSES": str(ranks)}
    each = 'for n in $(seq 0 $((PROCESSES - 1))); do PROCESS=$n "$@" & pids="$pids $!"; done'
    return Launch(["sh", "-c", f"{each}; wait $pids", "sh", str(python)], variables)


def launcher(framework, ranks):
    """``horovod`` starts through mpirun, which is much quicker than ``horovodrun``."""
    count = str(ranks)
    if framework == "python":
        return Launch([sys.executable], {})
    if framework == "jax":
        return _by_hand(tool_environment("jax") / "bin/python", ranks)
    if framework == "ray":
        return Launch([str(tool_environment("ray") / "bin/python")], {**RAY, "WORKERS": count})
    if framework == "mpi4py":
        return Launch([program("mpiexec"), "-n", count, sys.executable], {})
    torchrun = ["-m", "torch.distributed.run", *_TORCHRUN, f"--nproc-per-node={count}"]
    if framework == "torch":
        return Launch([program("torchrun"), *torchrun[2:]], {})
    if framework == "torch-nccl":
        return Launch([sys.executable, *torchrun], {})
    if framework in SIMULATED_GPUS:
        build = {"SIMULATED_GPU_BUILD": str(simulated_gpu.built_for(TORCH_PYTHON))}
        return Launch([TORCH_PYTHON, *torchrun], SIMULATED_GPUS[framework] | build)
    if framework == "horovod":
        return _in_environment("horovod-mpi", "mpirun", "-n", count, **_HOROVOD_MPI)
    hosts = ("-np", count, "-H", f"localhost:{count}")
    if framework == "horovodrun":
        return _in_environment("horovod-mpi", "horovodrun", *hosts, **_HOROVOD_MPI)
    if framework == "horovod-gloo":
        return _in_environment("horovod-gloo", "horovodrun", *hosts, "--network-interface", "lo")
    raise ValueError(f"no launcher is known for {framework}")


def job_environment(folder, **variables):
    """The tester's own settings and home folder stay out of it."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("STALLWATCH_", "SLURM_"))}
    return {
        **inherited,
        **_QUIET_AND_LOCAL,
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(LIBRARY),
        "XDG_STATE_HOME": str(folder / "state"),
        **{key: str(value) for key, value in variables.items()},
    }


class Job:
    """Use it in ``with``, which ends every process that it started, however deeply."""

    def __init__(
        self, folder, command, options=(), variables=None, stdin=subprocess.PIPE, cwd=None
    ):
        """``options=None`` runs ``command`` as it is, which may hold its own ``stallwatch run``."""
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.inbox = Inbox().__enter__()
        self.ends_by = math.inf
        """No wait for it lasts beyond this moment."""
        self._mark = uuid.uuid4().hex
        self._saved = self.folder / "saved.json"
        settings = {"STALLWATCH_WEBHOOK": self.inbox.url, "STALLWATCH_SAVE": self._saved}
        if os.environ.get("RECORD"):
            settings["STALLWATCH_RECORD"] = self.folder / "reports.jsonl"
        self.environment = job_environment(
            self.folder, **{**settings, _MARK: self._mark, "OUT": self.folder, **(variables or {})}
        )
        prefix = [] if options is None else [STALLWATCH, "run", *map(str, options), "--"]
        with open(self.folder / "stdout", "wb") as out, open(self.folder / "stderr", "wb") as err:
            self.process = subprocess.Popen(
                [*prefix, *map(str, command)],
                env=self.environment,
                cwd=cwd or self.folder,
                stdin=stdin,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        document = self.document()
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self.process.wait()
        self.process.wait()
        if self.process.stdin:
            with contextlib.suppress(OSError):
                self.process.stdin.close()
        self.inbox.__exit__()
        for folder in self.shared_folders() if document else ():
            subprocess.run(["rm", "-rf", folder], check=True)

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text(errors="replace")

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text(errors="replace")

    def processes(self):
        """All that are alive, the sidecar and the embedded server too."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == self._mark:
                    found.append(process)
        return found

    def processes_running(self, word):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if any(word in argument for argument in process.cmdline()[1:4]):
                    found.append(process)
        return found

    def shared_folders(self):
        """Under SLURM the node's name follows the job's id."""
        name = folder_name({"STALLWATCH_JOB_ID": self.document()["job"]["id"]}, os.getuid())
        return [path for end in ("", "-*") for path in Path("/dev/shm").glob(name + end)]

    def signal_group(self, number=signal.SIGINT):
        """As a terminal does."""
        os.killpg(self.process.pid, number)

    def document(self):
        return json.loads(self._saved.read_text()) if self._saved.exists() else None

    def incidents(self):
        document = self.document()
        return document["incidents"] if document else []

    def events(self):
        """The bodies that the webhook has had."""
        return [post.json for post in self.inbox.taken]

    def pages(self):
        return [event["incident"] for event in self.events() if event["event"] != "resolved"]

    def wait_for(self, condition, what, timeout=420):
        """Fails as soon as the job has ended without it, and shows what the job said."""

        def met():
            has_ended = self.process.poll() is not None
            value = condition()
            assert value or not has_ended, f"the job ended without {what}\n{self.story()}"
            return value

        return wait_for(met, lambda: f"{what}\n{self.story()}", self._within(timeout))

    def _within(self, timeout):
        return min(timeout, self.ends_by - time.monotonic())

    def page(self, kind=None):
        """The first page, or the first of that kind."""
        return self.wait_for(
            lambda: next((page for page in self.pages() if kind in (None, page["kind"])), None),
            f"a page ({kind or 'any'})",
        )

    def incident(self, kind):
        """From the saved document, which has notices too."""
        return self.wait_for(
            lambda: next((each for each in self.incidents() if each["kind"] == kind), None),
            f"an incident ({kind})",
        )

    def await_output(self, text, times=1):
        self.wait_for(lambda: (self.stdout + self.stderr).count(text) >= times, repr(text))

    def await_watching(self):
        """Until every rank has joined and is watched."""
        self.await_output("stallwatch: watching")

    def finish(self, timeout=420):
        """Wait for ``run`` to exit, and return its status."""
        self.wait_for(lambda: self.process.poll() is not None, "the end", timeout)
        return self.process.returncode

    def story(self):
        return f"--- stdout\n{self.stdout[-2000:]}\n--- stderr\n{self.stderr[-6000:]}"


def start(folder, script, framework="mpi4py", ranks=4, args=(), options=(), variables=None, **more):
    """``script`` is a path, or a name in ``tests/scenarios/jobs``. It runs in its own folder."""
    script = JOBS / script
    launch = launcher(framework, ranks)
    variables = {**launch.variables, "FRAMEWORK": framework, **(variables or {})}
    command = [*launch.command, script.name, *args]
    return Job(folder, command, options, variables, cwd=script.parent, **more)
