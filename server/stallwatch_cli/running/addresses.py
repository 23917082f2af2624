"""Decides where the embedded server listens, and by which address the ranks reach it."""

import contextlib
import fcntl
import ipaddress
import socket
from collections.abc import Iterator, Sequence
from urllib.parse import urlsplit

from stallwatch_agent.errors import UserError

_HOSTS_TRIED = 2
_SIOCGIFADDR = 0x8915


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen_on(address: str | None, default_host: str) -> socket.socket:
    address = address or default_host
    host, colon, port = address.rpartition(":")
    if not colon or address.endswith("]"):
        host, port = ("", address) if address.isdigit() else (address, "0")
    if not (port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536) or (
        ":" in host and not host.startswith("[")
    ):
        raise UserError(f"--listen takes HOST, PORT, HOST:PORT or [IPV6]:PORT, not {address!r}")
    host = host.strip("[]") or default_host
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server(
            (host, int(port)), family=family, backlog=4096, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"--listen: cannot listen on {address}: {error}") from None


def advertised_url(listener: socket.socket, advertise: str | None, hosts: Sequence[str]) -> str:
    host, port = listener.getsockname()[:2]
    if advertise is None:
        host = _own_address(hosts) if host in ("0.0.0.0", "::") else host
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"http://{advertise}")
        is_plain = advertise.isascii() and advertise.isprintable() and not {*"@ "} & {*advertise}
        if parts.hostname and parts.netloc == advertise and is_plain and parts.port != 0:
            return f"http://{advertise}" if parts.port else f"http://{advertise.rstrip(':')}:{port}"
    raise UserError(f"--advertise takes HOST or HOST:PORT, not {advertise!r}")


def _own_address(hosts: Sequence[str]) -> str:
    """Find the address that faces those hosts, which need not know this one by name."""
    for host in hosts[:_HOSTS_TRIED]:
        with contextlib.suppress(OSError, ValueError), socket.socket(type=socket.SOCK_DGRAM) as way:
            way.connect((host, 9))  # This only looks up the route, and sends nothing.
            address: str = way.getsockname()[0]
            if not is_loopback(address):
                return address
    name = socket.gethostname()
    with contextlib.suppress(OSError, ValueError):
        socket.gethostbyname(name)
        return name
    return next((each for each in interface_addresses() if not is_loopback(each)), "127.0.0.1")


def interface_addresses() -> Iterator[str]:
    for _, name in socket.if_nameindex():
        with contextlib.suppress(OSError), socket.socket() as asker:
            answer = fcntl.ioctl(asker, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
            yield socket.inet_ntoa(answer[20:24])
