"""Runs the HTTP server beside the monitor."""

import asyncio
import contextlib
import gc
import resource
import socket
from collections.abc import Iterator

import uvicorn

from stallwatch_server.access import Access
from stallwatch_server.api.app import create_app
from stallwatch_server.errors import SetupError
from stallwatch_server.monitor import Monitor


class HttpServer(uvicorn.Server):
    def __init__(self, monitor: Monitor, access: Access) -> None:
        settings = monitor.settings
        config = uvicorn.Config(
            create_app(monitor, access),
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
        async def relay_stop() -> None:
            await stop.wait()
            self.should_exit = True

        relay = asyncio.create_task(relay_stop())
        try:
            await self.serve([listener])
        finally:
            relay.cancel()


def prepare_process() -> None:
    """Every node keeps a connection open, and reports make garbage without cycles."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
