"""Asks the kernel which user of this host is at the other end of a TCP connection."""

import contextlib
import errno
import functools
import ipaddress
import pwd
import socket
import struct
from typing import Any

Address = tuple[Any, ...]

# See sock_diag(7).
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST = 4, 20, 1
_HEADER = struct.Struct("=IHHII")
_QUERY = struct.Struct("=BBxxI4s16s16sI8s")
_ANSWER = struct.Struct("=4x4s56xII")
_ALL = 2**32 - 1


def uid_of(client: Address, server: Address) -> int | None:
    """Find the client's user, or ``None`` where it is on another host or has hung up."""
    if client[0] != server[0] and not ipaddress.ip_address(client[0]).is_loopback:
        return None
    family = socket.AF_INET6 if ":" in client[0] else socket.AF_INET
    hosts = [socket.inet_pton(family, end[0].partition("%")[0]) for end in (client, server)]
    ports = struct.pack("!HH", client[1], server[1])
    try:
        uid, inode = _ask_netlink(family, ports, hosts)
    except OSError:  # Sandboxes such as gVisor have no sock_diag.
        uid, inode = _search_proc(ports, hosts)
    return uid if inode else None  # A socket that nobody holds any more reads as root's.


def _ask_netlink(family: int, ports: bytes, hosts: list[bytes]) -> tuple[int, int]:
    query = _QUERY.pack(family, socket.IPPROTO_TCP, _ALL, ports, *hosts, 0, b"\xff" * 8)
    header = _HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + query)
        answer = kernel.recv(4096, socket.MSG_DONTWAIT)
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        raise OSError(errno.ENOENT, "no such socket, or no module to look for it")
    found_ports, uid, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    # Where there is no such connection, the kernel offers whatever listens on that port.
    return (uid, inode) if found_ports == ports else (0, 0)


def _search_proc(ports: bytes, hosts: list[bytes]) -> tuple[int, int]:
    mapped = bytes(10) + b"\xff\xff"
    hosts = [host.removeprefix(mapped) for host in hosts]
    tables = {"tcp6": [mapped + host if len(host) == 4 else host for host in hosts]}
    if len(hosts[0]) == 4:
        tables["tcp"] = hosts
    for table, addresses in tables.items():
        wanted = [
            "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", host)) + f":{port:04X}"
            for host, port in zip(addresses, struct.unpack("!HH", ports), strict=True)
        ]
        with contextlib.suppress(OSError), open(f"/proc/net/{table}") as lines:
            for fields in map(str.split, lines):
                if fields[1:3] == wanted:
                    return int(fields[7]), int(fields[9])
    return 0, 0


@functools.lru_cache(maxsize=4096)
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
