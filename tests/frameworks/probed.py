"""Runs a real job under the probe alone, with no sidecar, and reads its ranks' records."""

import ast
import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

import stallwatch
from stallwatch import _layout as layout
from stallwatch_agent.records.ledger import read_ledger
from stallwatch_agent.records.reader import RecordReader
from tests.support.server import free_port
from tests.support.tools import tool_environment, wait_for

JOBS = Path(__file__).parent / "jobs"
BOOT = Path(stallwatch.__file__).parent / "_boot"
QUIET = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    "UCX_TLS": "self,sm",
    "FI_TCP_IFACE": "lo",
    "HYDRA_IFACE": "lo",
    "TF_CPP_MIN_LOG_LEVEL": "2",
}


class Seen(NamedTuple):
    """One wait of a rank's main thread."""

    op: str
    needs: str = "all"
    peer: int | None = None
    name: str | None = None
    group: str = "world"
    soft: bool = False


def _case_of(site):
    """The function marked ``@case`` that holds the site, or one of the calls that lead to it."""
    for place in (site.where, *reversed(site.path)):
        name, _, line = place.rpartition(" ")[2].partition(":")
        for node in ast.parse((JOBS / name).read_text()).body if name else ():
            if getattr(node, "decorator_list", ()) and node.lineno <= int(line) <= node.end_lineno:
                return node.name
    return None


def torch_ranks(script, size=2, python=sys.executable):
    """Commands with their variables, as a launcher would start them."""
    world = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    world.update(LOCAL_WORLD_SIZE=str(size), GROUP_RANK="0", TORCHELASTIC_RUN_ID="none")
    return [
        ([python, script], {**world, "RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(size)
    ]


def horovod_ranks(script, size=2):
    programs = tool_environment("horovod-mpi") / "bin"
    path = f"{programs}{os.pathsep}{os.environ['PATH']}"
    return [([programs / "mpirun", "-np", str(size), programs / "python", script], {"PATH": path})]


class ProbedJob:
    def __init__(self, folder, commands, *arguments, watched=True, **variables):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        self._log = folder / "output"
        self._readers = {}
        environment = {**os.environ, **QUIET, "GATES": str(folder), **variables}
        if watched:
            environment.update(
                PYTHONPATH=str(BOOT), STALLWATCH_JOB_ID="probed", STALLWATCH_SHM_DIR=str(folder)
            )
        with self._log.open("ab") as log:
            self._processes = [
                subprocess.Popen(
                    [*command, *arguments],
                    cwd=JOBS,
                    env={**environment, **own},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
                for command, own in commands
            ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            if process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    for child in psutil.Process(process.pid).children(recursive=True):
                        with contextlib.suppress(psutil.Error):
                            child.send_signal(signal.SIGKILL)
                process.kill()
                process.wait()
        for reader in self._readers.values():
            reader.close()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def record(self, rank):
        """The latest state of that rank's record, or ``None`` until it has joined."""
        for path in self.folder.glob(f"*/*{layout.RECORD_SUFFIX}"):
            if path not in self._readers:
                self._readers[path] = RecordReader(str(path))
            reader = self._readers[path]
            if reader.refresh() and reader.facts.joined_as and reader.facts.joined_as[0] == rank:
                return reader
        return None

    def ledger(self, rank):
        record = self.record(rank)
        return record and read_ledger(record, lambda _: True)

    def steps(self, rank):
        return self.record(rank).count(layout.OPTIMIZER_STEPS)

    def waits(self, rank, case=None):
        """What its main thread waits for, if a line of the job's ``case`` submitted that."""
        ledger = self.ledger(rank)
        waits = [(w, ledger.calls[w.call]) for w in ledger.threads[0].waits] if ledger else []
        return {
            Seen(
                call.op,
                call.needs,
                call.peer,
                wait.name,
                ledger.groups[call.group].label,
                call.soft,
            )
            for wait, call in waits
            if case in (None, _case_of(call.site))
        }

    def until(self, condition, what):
        def holds():
            has_failed = any(process.poll() for process in self._processes)
            outcome = condition()
            assert outcome or not has_failed, self.output
            return outcome

        return wait_for(
            holds,
            lambda: f"{what() if callable(what) else what}\n{self.output}",
            240,
        )

    def open_gate(self, name):
        (self.folder / f"gate-{name}").touch()

    def expect_waits(self, expected):
        """In each case of the job, rank 0 must be seen to wait until rank 1 is let through."""
        for case, seen in expected.items():
            self.until(
                lambda case=case, seen=seen: seen in self.waits(0, case),
                lambda case=case, seen=seen: f"{seen} in {case}, but saw {self.waits(0)}",
            )
            self.open_gate(case)

    def finish(self, size=2):
        """Wait for the end of every rank's script. Unwatched, Gloo may hang after that."""
        self.until(lambda: self.output.count("script finished") >= size, "the end of the script")

    def assert_level(self, size=2):
        """After a healthy job: the probe saw everything, and all ranks agree on the counts."""
        counts = {}
        for rank in range(size):
            facts, ledger = self.record(rank).facts, self.ledger(rank)
            assert (facts.blind, facts.notes) == ((), ()), facts
            assert not self.waits(rank)
            assert not (left := [call for call in ledger.calls if call.pending]), left
            for index, group in enumerate(ledger.groups):
                names = {
                    (name, tensors.submitted)
                    for tensors in ledger.tensors
                    for name in tensors.names
                    if ledger.calls[tensors.call].group == index and tensors.submitted > 1
                }
                own = (group.members, group.submitted, names)
                assert counts.setdefault(group.key, own) == own
