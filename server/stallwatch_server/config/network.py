"""What the server and its clients agree on about reaching each other."""

import hashlib
import ipaddress
import socket

PROVISIONAL_PREFIX = "swp."
"""Marks a provisional token, which ``run`` made up while the server was away."""


def digest_of(token: str) -> str:
    """Hash a token for looking it up, so that the time of a lookup tells nothing of it."""
    return hashlib.sha256(token.encode()).hexdigest()


def is_local(host: str) -> bool:
    """Whether a host is inside the cluster, where a proxy to the internet cannot reach it."""
    if "." not in host and ":" not in host:
        return True
    try:
        addresses = [entry[4][0] for entry in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError):
        return False
    return not any(ipaddress.ip_address(address).is_global for address in addresses)
