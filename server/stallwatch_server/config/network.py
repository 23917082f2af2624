"""What the server and its clients agree on about reaching each other."""

import hashlib
import ipaddress
import socket

PROMISED_PREFIX = "swp."
"""Marks a token that ``run`` made up itself."""


def digest_of(token: str) -> str:
    """Tokens are looked up by digest, so the time that a lookup takes tells nothing of them."""
    return hashlib.sha256(token.encode()).hexdigest()


def is_local(host: str) -> bool:
    """A cluster's proxy leads to the internet, and would swallow a request to a neighbour."""
    if "." not in host and ":" not in host:
        return True
    try:
        addresses = [entry[4][0] for entry in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError):
        return False
    return not any(ipaddress.ip_address(address).is_global for address in addresses)
