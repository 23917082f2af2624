"""Runs the HTTP server beside the monitor: uvicorn's protocol, on connections that we accept."""

import asyncio
import contextlib
import gc
import logging
import resource
import socket
import sys
from email.utils import formatdate

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from stallwatch_server.api.front import Front
from stallwatch_server.api.gate import Gate
from stallwatch_server.app.connections import Connection, Connections
from stallwatch_server.auth.access import Access
from stallwatch_server.config.errors import SetupError
from stallwatch_server.monitor.monitor import Monitor

_LONGEST_HEAD = 2**20


class _Protocol(HttpToolsProtocol):
    """uvicorn keeps a request's line and headers however long they grow."""

    _head_bytes: int | None = 0

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > _LONGEST_HEAD:
                self.send_400_response(f"the headers may be {_LONGEST_HEAD} bytes long")
                return
        super().data_received(data)

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()


class HttpServer:
    def __init__(self, monitor: Monitor, access: Access) -> None:
        settings = monitor.settings
        self.front = Front(Gate(monitor, access))
        self._state = ServerState()
        self._config = uvicorn.Config(
            self.front,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=75,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        try:
            self._config.load()
        except OSError as error:
            raise SetupError(f"cannot use tls_cert and tls_key: {error.strerror}") from None
        # It warns of each malformed request, with which anyone could fill the disk.
        logging.getLogger("uvicorn.error").setLevel(logging.ERROR)

    def _speak(self, connection: Connection) -> asyncio.Protocol:
        return _Protocol(self._config, self._state, {"connection": connection})

    async def serve_until(self, stop: asyncio.Event, listener: socket.socket) -> None:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
        connections = Connections(listener, self._speak, self._config.ssl)
        async with asyncio.TaskGroup() as group:
            accepting = group.create_task(connections.accept())
            while not stop.is_set():
                self._state.default_headers = [(b"date", formatdate(usegmt=True).encode())]
                connections.close_idle()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), 1.0)
            accepting.cancel()
        if self._state.tasks:
            await asyncio.wait(self._state.tasks, timeout=1.0)
        connections.close()


def prepare_process() -> None:
    """Every node keeps a connection open, and reports make garbage without cycles."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    # Every read and write lets go of the GIL, and waits this long for it while a thread diagnoses.
    sys.setswitchinterval(0.0002)
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
