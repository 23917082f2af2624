"""Three machines on one bridge, each with its own network, host name and shared memory.

The test's own thread is on ``head``. The two nodes run a real sshd, and have their own processes.
"""

import contextlib
import shlex
import socket
import subprocess

import psutil

from tests.deploy.machines import private_network
from tests.support import jobs
from tests.support.tools import program, wait_for

ADDRESSES = {"head": "10.99.0.1", "node-a": "10.99.0.2", "node-b": "10.99.0.3"}
NODES = ("node-a", "node-b")
_ON_THE_BRIDGE = {
    "GLOO_SOCKET_IFNAME": "eth0",
    "UCX_TLS": "self,tcp",
    "UCX_NET_DEVICES": "eth0",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "eth0",
    "HYDRA_IFACE": "eth0",
}
_DROP = """
table inet test {{
    chain input {{ type filter hook input priority 0; {match} drop; }}
}}
"""
_REFUSE = """
table inet test {{
    chain output {{ type filter hook output priority 0; tcp dport {port} reject with tcp reset; }}
}}
"""


def _run(*words, **options):
    subprocess.run(list(map(str, words)), check=True, text=True, **options)


def ranks_on(name, ranks):
    half = ranks // 2
    return list(range(half) if name == NODES[0] else range(half, ranks))


def torchrun(name, ranks):
    return [
        *(program("torchrun"), "--nnodes=2", f"--node-rank={NODES.index(name)}"),
        *(f"--nproc-per-node={len(ranks_on(name, ranks))}", f"--master-addr={NODES[0]}"),
    ]


class Cluster:
    def __init__(self, folder):
        self.folder = folder / "cluster"
        self._stack = contextlib.ExitStack()
        self._inits = {}

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(private_network())
            self._write_files()
            # A bridge otherwise borrows a port's address, and loses it with that node.
            self._ip("link add eth0 address 02:00:00:00:00:01 type bridge", *self._address("head"))
            for name in NODES:
                self._boot(name, stack)
            for name in NODES:
                wait_for(lambda name=name: self._answers(name), f"sshd on {name}")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _write_files(self):
        folder = self.folder
        (folder / "bin").mkdir(parents=True)
        hosts = {"localhost": "127.0.0.1", **ADDRESSES}
        (folder / "hosts").write_text("".join(f"{at} {name}\n" for name, at in hosts.items()))
        _run(program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", folder / "key")
        (folder / "sshd_config").write_text(
            f"HostKey {folder}/key\nAuthorizedKeysFile {folder}/key.pub\nStrictModes no\n"
            f"PidFile none\nKexAlgorithms curve25519-sha256\nSetEnv HOME={folder}\n"
        )
        (folder / "known_hosts").write_text("* " + (folder / "key.pub").read_text())
        (folder / "ssh_config").write_text(
            f"IdentityFile {folder}/key\nUserKnownHostsFile {folder}/known_hosts\nBatchMode yes\n"
        )
        ssh = folder / "bin/ssh"
        ssh.write_text(
            f"#!/bin/sh\nprintf '%s\\n' \"$*\" >> {folder}/ssh.log\n"
            f'exec {program("ssh")} -F {folder}/ssh_config "$@"\n'
        )
        ssh.chmod(0o755)

    @staticmethod
    def _address(name):
        return f"address add {ADDRESSES[name]}/24 dev eth0", "link set eth0 up", "link set lo up"

    def _ip(self, *commands, prefix=()):
        _run(*prefix, program("ip"), "-batch", "-", input="\n".join(commands))

    def _as_machine(self, name, *namespaces):
        script = (
            f"hostname {name} && mount -t tmpfs shm /dev/shm && "
            f'mount --bind {self.folder}/hosts /etc/hosts && exec "$@"'
        )
        unshare = [program("unshare"), "--uts", "--ipc", "--mount", *namespaces]
        return [*unshare, "sh", "-c", script, "sh"]

    def _boot(self, name, stack):
        sshd = shlex.join([program("sshd"), "-D", "-e", "-f", f"{self.folder}/sshd_config"])
        script = f"mount -t tmpfs run /run && mkdir /run/sshd && {{ {sshd} & echo; read _; }}"
        namespaces = "--net", "--pid", "--kill-child", "--mount-proc"
        with open(self.folder / f"{name}.log", "w") as log:
            machine = subprocess.Popen(
                [*self._as_machine(name, *namespaces), "sh", "-c", script],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        stack.enter_context(machine)  # The machine is off once its stdin is closed.
        assert machine.stdout.readline(), (self.folder / f"{name}.log").read_text()
        (self._inits[name],) = psutil.Process(machine.pid).children()
        self._ip(
            f"link add {name} type veth peer name eth0 netns {self._inits[name].pid}",
            f"link set {name} master eth0 up",
        )
        self._ip(*self._address(name), prefix=self.on(name))

    @staticmethod
    def _answers(name):
        with contextlib.suppress(OSError), socket.create_connection((ADDRESSES[name], 22), 5):
            return True

    def on(self, name):
        """A prefix that runs a command on that machine."""
        if name == "head":
            return self._as_machine(name)
        pid = self._inits[name].pid
        namespaces = "--net", "--uts", "--ipc", "--mount", "--pid"
        return [program("nsenter"), f"--target={pid}", *namespaces, f"--wd={jobs.JOBS}"]

    def launcher(self, framework, ranks, script):
        """Starts ``script`` from the head, with half of the ranks on each node."""
        local = jobs.launcher(framework, ranks)
        starter, python = local.command[0], local.command[-1]
        hosts = ",".join(f"{name}:{len(ranks_on(name, ranks))}" for name in NODES)
        if framework == "torch":
            agents = (
                shlex.join([*self.on(name), *torchrun(name, ranks), *script]) for name in NODES
            )
            both = "{} & first=$!; {} && wait $first".format(*agents)
            # Nothing in this command tells `run` that it leaves the node.
            return jobs.Launch(["sh", "-c", both], {"STALLWATCH_LISTEN": "0.0.0.0"})
        if framework in ("mpi4py", "horovod"):
            words = [starter, "-hosts", hosts, "-n", str(ranks)]
        else:
            words = [starter, "-np", str(ranks), "-H", hosts, "--network-interface", "eth0"]
        return jobs.Launch([*words, python, *script], local.variables)

    def start(self, folder, command, variables, machine="head"):
        path = variables.get("PATH") or jobs.job_environment(folder)["PATH"]
        variables = {
            **variables,
            **_ON_THE_BRIDGE,
            "PATH": f"{self.folder}/bin:{path}",
            "HYDRA_LAUNCHER_EXEC": self.folder / "bin/ssh",
            "HOME": self.folder,
            "XDG_STATE_HOME": self.folder / "state",
        }
        return jobs.Job(folder, [*self.on(machine), *command], None, variables, cwd=jobs.JOBS)

    def ssh_command_lines(self):
        return (self.folder / "ssh.log").read_text()

    def processes(self, name, word):
        """Those on that node whose first arguments hold ``word``."""
        found = []
        for process in self._inits[name].children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if any(argument == word for argument in process.cmdline()[1:4]):
                    found.append(process)
        return found

    def shared_folders(self, name):
        listing = subprocess.check_output([*self.on(name), "ls", "/dev/shm"], text=True)
        return [entry for entry in listing.split() if entry.startswith("stallwatch")]

    def cut_link(self, name):
        self._ip(f"link set {name} down")

    def kill_everything_on(self, name):
        self._inits[name].kill()

    def drop_packets(self, name, match):
        """Those that arrive at that node, and fit an nftables expression."""
        _run(*self.on(name), program("nft"), "-f", "-", input=_DROP.format(match=match))

    def refuse_connections(self, name, port):
        """Those that the node makes to that port."""
        rules = _REFUSE.format(port=port)
        _run(*self.on(name), program("nft"), "-f", "-", input=rules)
