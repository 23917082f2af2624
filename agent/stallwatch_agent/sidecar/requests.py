"""Finds the jobs on this node that ask for a sidecar, since they cannot start one themselves."""

import contextlib
import os
import pwd
import stat
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from stallwatch import _node

_LONGEST_REQUEST = 65536
_START = 'exec 9<&0 </dev/null; exec "$0" -I -m stallwatch_agent.sidecar "$@"'


@dataclass(frozen=True)
class Request:
    folder: str
    descriptor: int
    """The folder, with its lock held."""
    uid: int
    gid: int
    settings: dict[str, str]

    def start_sidecar(self, environment: Mapping[str, str], life: int) -> subprocess.Popen[bytes]:
        """Start it as the job's own user, so that a job gains nothing by what it writes."""
        identity: dict[str, Any] = {}
        if self.uid != os.geteuid():
            identity = {"user": self.uid, "group": self._group(), "extra_groups": []}
        return subprocess.Popen(
            ["/bin/sh", "-c", _START, sys.executable, str(life), self.folder],
            stdin=self.descriptor,
            stdout=subprocess.DEVNULL,
            env=environment,
            cwd="/",
            **identity,
        )

    def _group(self) -> int:
        """Choose the job's own group, which reading its stacks needs, if the user is in it."""
        with contextlib.suppress(KeyError):
            user = pwd.getpwuid(self.uid)
            if self.gid not in os.getgrouplist(user.pw_name, user.pw_gid):
                return user.pw_gid
        return self.gid


def open_requests(root: str) -> Iterator[Request]:
    """Yield the requests that no sidecar serves. Each is good until the next is taken."""
    for name in sorted(os.listdir(root)):
        if not name.startswith("stallwatch-"):
            continue
        folder = os.path.join(root, name)
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError:
            continue
        try:
            if request := _read(folder, descriptor):
                yield request
        finally:
            os.close(descriptor)


def _read(folder: str, descriptor: int) -> Request | None:
    """Read a folder's request. Every user can write here, so nothing is taken on trust."""
    owner = os.fstat(descriptor)
    if owner.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        return None
    try:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(_node.REQUEST, flags, dir_fd=descriptor), "rb") as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                return None
            *entries, unfinished = os.fsdecode(file.read(_LONGEST_REQUEST)).split("\0")
    except OSError:
        return None
    pairs = (entry.partition("=") for entry in entries)
    settings = {name: value for name, _, value in pairs if name in _node.JOB_SETTINGS}
    if unfinished or "STALLWATCH_JOB_ID" not in settings:
        return None
    if os.path.basename(folder) != _node.folder_name(settings, owner.st_uid):
        return None
    if not _node.try_to_lock(descriptor):
        return None
    return Request(folder, descriptor, owner.st_uid, owner.st_gid, settings)
