"""Accepts connections, and keeps those that say nothing from using up the server's descriptors."""

import asyncio
import contextlib
import functools
import ipaddress
import resource
import socket
import ssl
import time
from collections.abc import Callable

from stallwatch_server.auth.local_users import Address, uid_of

_FIRST_REQUEST_S = 10.0
_NEXT_REQUEST_S = 90.0
"""Longer than a node ever waits between two reports, and than any request takes."""
_DESCRIPTORS_SPARED = 128
"""For pages and the database."""
_ACCEPTED_AT_ONCE = 256


class Connection:
    def __init__(self, accepted: socket.socket, client: Address) -> None:
        self.client = client
        self.server: Address = accepted.getsockname()
        self.deadline = time.monotonic() + _FIRST_REQUEST_S
        self.socket = accepted
        self.opening: asyncio.Task[None] | None = None
        self.transport: asyncio.Transport | None = None

    def note_request(self) -> None:
        self.deadline = time.monotonic() + _NEXT_REQUEST_S

    @functools.cached_property
    def uid(self) -> int | None:
        """Of a client on this host."""
        is_here = (
            self.client[0] == self.server[0] or ipaddress.ip_address(self.client[0]).is_loopback
        )
        return uid_of(self.client, self.server) if is_here else None

    def abort(self) -> None:
        if self.transport:
            self.transport.abort()
        elif self.opening:
            self.opening.cancel()


class Connections:
    def __init__(
        self,
        listener: socket.socket,
        speak: Callable[[Connection], asyncio.Protocol],
        tls: ssl.SSLContext | None,
    ) -> None:
        self._listener = listener
        self._speak = speak
        self._tls = tls
        self._open: list[Connection] = []
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._most = max(descriptors - _DESCRIPTORS_SPARED, descriptors // 2)

    async def accept(self) -> None:
        """Until it is cancelled. Many in each turn, or a busy server would shut new callers out."""
        loop, waiting = asyncio.get_running_loop(), asyncio.Event()
        self._listener.setblocking(False)
        loop.add_reader(self._listener, waiting.set)
        try:
            while await waiting.wait():
                waiting.clear()
                if not self._accept_some():
                    self._make_room()
                    await asyncio.sleep(0.01)
        finally:
            loop.remove_reader(self._listener)
            self._listener.close()

    def _accept_some(self) -> bool:
        """False if there is no room."""
        for _ in range(_ACCEPTED_AT_ONCE):
            if len(self._open) >= self._most:
                return False
            try:
                connection = Connection(*self._listener.accept())
            except (BlockingIOError, ConnectionError):
                break
            except OSError:
                return False
            connection.opening = asyncio.create_task(self._start(connection))
            self._open.append(connection)
        return True

    async def _start(self, connection: Connection) -> None:
        with contextlib.suppress(OSError):  # As when TLS's handshake fails, which closes it.
            connection.transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
                lambda: self._speak(connection), connection.socket, ssl=self._tls
            )

    def close_idle(self) -> None:
        now = time.monotonic()
        self._open = [each for each in self._open if each.socket.fileno() >= 0]
        for connection in self._open:
            if connection.deadline < now:
                connection.abort()

    def _make_room(self) -> None:
        """Those that have never asked for anything go first. The others will connect again."""
        self.close_idle()
        spare = len(self._open) - self._most * 9 // 10
        for connection in sorted(self._open, key=lambda each: each.deadline)[: max(spare, 0)]:
            connection.abort()

    def close(self) -> None:
        for connection in self._open:
            if connection.transport:
                connection.transport.close()  # What has been written still goes out.
            else:
                connection.abort()
