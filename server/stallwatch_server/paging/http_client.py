"""The server's HTTP client, for receivers and for following another server."""

import asyncio
import functools
import ssl
import urllib.request

import httpx2

from stallwatch_server.config.network import is_local

TIMEOUT_S = 10.0


class HttpClient:
    """Keeps its connections open, and uses the proxy variables only for public addresses."""

    def __init__(self, trust: ssl.SSLContext | None) -> None:
        self._pool = functools.cache(functools.partial(_make_pool, trust or True))

    async def to(self, url: str) -> httpx2.AsyncClient:
        has_proxy = bool(urllib.request.getproxies())
        return self._pool(has_proxy and not await asyncio.to_thread(is_local, httpx2.URL(url).host))


def _make_pool(trust: ssl.SSLContext | bool, is_proxied: bool) -> httpx2.AsyncClient:
    # With a transport of its own, a client ignores the proxy variables.
    direct = None if is_proxied else httpx2.AsyncHTTPTransport(verify=trust)
    agent = {"User-Agent": "stallwatch"}
    return httpx2.AsyncClient(verify=trust, timeout=TIMEOUT_S, transport=direct, headers=agent)
