"""Makes the client with which a command reaches its server."""

import urllib.request
from urllib.parse import urlsplit

from stallwatch_agent.client import Client
from stallwatch_agent.options import ServerAccess
from stallwatch_server.config.network import is_local

_DEFAULT_SERVER = "http://127.0.0.1:8642"


def connect(access: ServerAccess, timeout_s: float = 10.0) -> Client:
    """It goes through the user's proxy only to a server with a public address."""
    client = Client(access.server or _DEFAULT_SERVER, access.token, access.ca_file, timeout_s)
    if access.ca_file:
        _ = client.trust  # A file that cannot be used is the user's mistake, and no outage.
    parts = urlsplit(client.url)
    proxy = urllib.request.getproxies().get(parts.scheme)
    if proxy and not (urllib.request.proxy_bypass(parts.netloc) or is_local(parts.hostname or "")):
        client.proxy = proxy if "://" in proxy else f"http://{proxy}"
    return client
