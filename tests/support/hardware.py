"""Stand-ins for a GPU driver, for the ports in sysfs, for NCCL's RAS and for a program in C."""

import contextlib
import functools
import hashlib
import json
import os
import socket
import socketserver
import subprocess
import threading

from stallwatch_agent.nccl.setup import PLUGIN
from tests.support.tools import ROOT, TOOLS, missing, program

SOURCES = ROOT / "tests/hardware/stand_ins"
WITH_PLUGIN = ("--nccl-plugin", "on")


@functools.cache
def built(source, name, *flags):
    """Compile a file of C once, into a folder of its own."""
    texts = [path.read_bytes() for path in (source, *sorted(source.parent.glob("*.h")))]
    key = hashlib.sha256(b"".join([*texts, repr(flags).encode()])).hexdigest()[:16]
    path = TOOLS / "stand-ins" / key / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"partial-{os.getpid()}-{threading.get_ident()}")
        command = [program("gcc"), "-O1", "-g", "-pthread", *flags, source, "-ldl", "-o", partial]
        subprocess.run(command, check=True)
        partial.rename(path)
    return path


def nccl_program():
    if not PLUGIN.exists():
        missing("the NCCL plugin was not built")
    return built(SOURCES / "nccl_program.c", "nccl_program")


def under_mpiexec(fault, ranks=3):
    line = f'exec {nccl_program()} "$PMI_RANK" "$PMI_SIZE" {fault}'
    return [program("mpiexec"), "-n", ranks, "sh", "-c", line]


def _put(path, value):
    """So that no reader meets half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (draft := path.with_name(f".{path.name}")).write_text(f"{value}\n")
    draft.rename(path)


class Gpus:
    """A node's GPUs, each with four NVLinks and in good health."""

    def __init__(self, folder, count=3, is_old=False):
        self.folder = folder / "gpus"
        flags = "-shared", "-fPIC", *["-DOLD_DRIVER"] * is_old
        library = built(SOURCES / "nvml.c", "libnvidia-ml.so.1", *flags)
        self.variables = {"LD_LIBRARY_PATH": str(library.parent), "NVML_STAND_IN": str(self.folder)}
        for index in range(count):
            self.set(index, celsius=55, utilization=100, reasons=0x4)
            if not is_old:
                self.set(index, ecc=0, remap_pending=0, remap_failed=0, field_230_0=0)
                self.set(index, **{f"link_{link}": 1 for link in range(4)}, field_163_2=17)

    def set(self, index, **figures):
        for name, value in figures.items():
            _put(self.folder / str(index) / name, value)

    def xid(self, index, number):
        with open(self.folder / "xids", "a") as file:
            file.write(f"{index} {number}\n")

    def pids(self):
        files = sorted(self.folder.glob("*/processes"))
        return [int(words[0]) for file in files if (words := file.read_text().split())]


class Ports:
    """A tree like /sys/class/infiniband, by the kernel's drivers/infiniband/core/sysfs.c."""

    _COUNTERS = (
        *("link_downed", "link_error_recovery", "symbol_error", "port_rcv_errors"),
        *("port_xmit_discards", "port_xmit_data", "port_rcv_data"),
    )

    def __init__(self, folder):
        """The first of its two adapters is cabled."""
        self.folder = folder / "class/infiniband"
        for adapter in (0, 1):
            self.set_state(adapter == 0, adapter)
            for name in self._COUNTERS:
                _put(self._port(adapter) / "counters" / name, 0)
            _put(self._port(adapter) / "hw_counters/local_ack_timeout_err", 3)

    def _port(self, adapter=0):
        return self.folder / f"mlx5_{adapter}/ports/1"

    def set_state(self, is_up, adapter=0):
        _put(self._port(adapter) / "state", "4: ACTIVE" if is_up else "1: DOWN")
        _put(self._port(adapter) / "phys_state", "5: LinkUp" if is_up else "2: Polling")

    def add(self, name, count=1):
        (path,) = self._port().glob(f"*counters/{name}")
        _put(path, int(path.read_text()) + count)

    def go_down(self):
        self.set_state(False)
        self.add("link_downed")

    def prefix(self):
        """Runs a command that sees this tree in place of /sys/class."""
        script = f'mount --bind {self.folder.parent} /sys/class && exec "$@"'
        return [program("unshare"), "--mount", "sh", "-c", script, "sh"]


class Ras(socketserver.ThreadingTCPServer):
    """Answers as NCCL 2.30's src/ras/client_support.cc does. ``states`` is by rank."""

    daemon_threads = allow_reuse_address = True

    def __init__(self, pids, address=("127.0.0.1", 0), has_json=True):
        super().__init__(address, None)
        self.address = "{}:{}".format(*self.server_address)
        self.pids, self.has_json = pids, has_json
        self.states = {}
        self.questions = self.to_ignore = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, connection, _):
        is_stopped, self.to_ignore = self.to_ignore > 0, self.to_ignore - 1
        is_json = False
        with contextlib.suppress(OSError):
            for line in connection.makefile():
                command = line.strip().lower()
                if is_stopped:
                    continue
                if command in ("status", "verbose status"):
                    self.questions += 1
                    connection.sendall(self._status() if is_json else b"NCCL version 2.27.3\n")
                    connection.shutdown(socket.SHUT_WR)
                    continue
                is_json |= command == "set format json" and self.has_json
                is_known = is_json or command.startswith("timeout ")
                connection.sendall(b"OK\n" if is_known else b"ERROR: Unknown command\n")

    def _status(self):
        present, absent = [], []
        for rank, pid in enumerate(self.pids()):
            state = self.states.get(rank)
            entry = {"rank": rank, "host": "10.1.0.7", "pid": pid, "cuda_dev": 0, "nvml_dev": rank}
            if state in ("unresponsive", "dead"):
                status = {"unresponsive": True, "considered_dead": state == "dead"}
                absent.append(entry | {"status": status})
            else:
                status = {
                    "init_state": 7 * (state == "joining"),
                    "async_error": 6 * (state == "error"),
                }
                status |= dict.fromkeys(("finalize_called", "destroy_flag", "abort_flag"), False)
                present.append(entry | {"status": status, "collective_counts": {"AllReduce": 9}})
        communicator = {"hash": "0xabc0", "size": len(present + absent), "ranks": present}
        answer = {
            "nccl_version": "2.30.7",
            "communicators": [communicator | {"missing_ranks": absent}],
        }
        return json.dumps(answer | {"ras": {"timeouts_count": 0}}, indent=2).encode() + b"\n"
