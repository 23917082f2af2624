"""Runs the HTTP server beside the monitor.

It runs on asyncio's own loop. uvloop accepts one connection in each turn, which shuts new callers
out of a busy server.
"""

import asyncio
import contextlib
import gc
import resource
import socket
import sys
from collections.abc import Iterator

import uvicorn

from stallwatch_server.access import Access
from stallwatch_server.api.front import Front
from stallwatch_server.api.gate import Gate
from stallwatch_server.errors import SetupError
from stallwatch_server.monitor import Monitor


class HttpServer(uvicorn.Server):
    def __init__(self, monitor: Monitor, access: Access) -> None:
        settings = monitor.settings
        self.front = Front(Gate(monitor, access))
        config = uvicorn.Config(
            self.front,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=8192,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=1,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        try:
            config.load()
        except OSError as error:
            raise SetupError(f"cannot use tls_cert and tls_key: {error.strerror}") from None
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the caller's business."""
        yield

    async def serve_until(self, stop: asyncio.Event, listener: socket.socket) -> None:
        self._stop = stop
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
        await self.serve([listener])

    async def main_loop(self) -> None:
        """Uvicorn's own notices a stop only at its next tick, while a job's user waits."""
        ticking = asyncio.create_task(super().main_loop())
        await self._stop.wait()
        ticking.cancel()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.tasks:
            await super().shutdown(sockets)
            return
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.shutdown()


def prepare_process() -> None:
    """Every node keeps a connection open, and reports make garbage without cycles."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    # Every read and write lets go of the GIL, and waits this long for it while a thread diagnoses.
    sys.setswitchinterval(0.0002)
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
