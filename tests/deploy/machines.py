"""Machines made of namespaces, with a user on them who is not root."""

import contextlib
import ctypes
import os
import pwd
import subprocess
import sys
from pathlib import Path

from tests.support.tools import ROOT, TOOLS, missing, need_root, program

USER = pwd.getpwnam("nobody")
MPI_OVER_TCP = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
"""MPICH's default, UCX, takes no loopback between two machines."""
_SETTINGS = ("alternatives", "group", "hosts", "ld.so.cache", "nsswitch.conf", "passwd", "ssl")
_CLONE_NEWNET = 0x40000000


@contextlib.contextmanager
def private_network(*addresses):
    """This thread, and all that it starts meanwhile, has a loopback of its own and nothing else."""
    need_root()
    ip = program("ip")
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as home:
        if libc.unshare(_CLONE_NEWNET):
            missing(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
        try:
            subprocess.run([ip, "link", "set", "lo", "up"], check=True)
            for address in addresses:
                subprocess.run([ip, "address", "add", f"{address}/8", "dev", "lo"], check=True)
            yield
        finally:
            assert libc.setns(home.fileno(), _CLONE_NEWNET) == 0


def _mount(how, source, target):
    """bubblewrap would make the folders above it for root alone."""
    parents = (word for parent in reversed(Path(target).parents) for word in ("--dir", parent))
    return [*parents, how, source, target]


def machine(name, folder, mounts=()):
    """A command's prefix: its own host name, processes and shared memory, and ``folder`` to use.

    It has the system's programs and the tests' own, read-only, and can take mounts at any path.
    All of its processes die with the one that this starts.
    """
    need_root()
    command = [program("bwrap"), "--die-with-parent", "--cap-add", "ALL", "--unshare-pid"]
    command += ["--unshare-uts", "--hostname", name, "--dev", "/dev", "--proc", "/proc"]
    for scratch in ("/dev/shm", "/tmp", "/run", "/var"):
        command += ["--perms", "1777", "--tmpfs", scratch]
    for system in ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/sys"):
        command += ["--ro-bind-try", system, system]
    command += ["--dir", "/etc"]
    for setting in _SETTINGS:
        command += ["--ro-bind-try", f"/etc/{setting}", f"/etc/{setting}"]
    tools = TOOLS.iterdir() if TOOLS.is_dir() else ()
    for path in sorted({Path(p).resolve() for p in (sys.base_prefix, sys.prefix, ROOT, *tools)}):
        command += _mount("--ro-bind", path, path)
    for source, target in [(folder, folder), *mounts]:
        command += _mount("--bind", source, target)
    # bubblewrap's own /proc is partly covered, and no container could be started below that.
    return [*command, "sh", "-c", 'mount -t proc proc /proc && exec "$@"', "sh"]


def as_user():
    identity = f"--reuid={USER.pw_uid}", f"--regid={USER.pw_gid}", "--clear-groups"
    return [program("setpriv"), *identity, "--inh-caps=-all", "--ambient-caps=-all"]


def users_folder(path):
    path.mkdir(parents=True, exist_ok=True)
    os.chown(path, USER.pw_uid, USER.pw_gid)
    return path
