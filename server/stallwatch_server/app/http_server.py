"""Serves HTTP with uvicorn's protocol, and adds the limits on connections that it lacks."""

import asyncio
import contextlib
import functools
import gc
import logging
import resource
import socket
import sys
from email.utils import formatdate

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from stallwatch_server.api.authenticator import Authenticator
from stallwatch_server.api.fast_path import FastPath
from stallwatch_server.auth.local_users import uid_of
from stallwatch_server.config.errors import SetupError
from stallwatch_server.config.log import is_news

_log = logging.getLogger(__name__)

_LONGEST_HEAD = 2**20
_FIRST_REQUEST_S, _NEXT_REQUEST_S = 10, 90
_DESCRIPTORS_SPARED = 128
"""For pages and the database."""
_ACCEPTED_AT_ONCE = 256


class _HttpConnection(HttpToolsProtocol):
    seconds_left = _FIRST_REQUEST_S
    """Counted down, not read from a clock: what a frozen server has not read was no silence."""
    _head_bytes: int | None = 0

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > _LONGEST_HEAD:
                self.send_400_response(f"the headers may be {_LONGEST_HEAD} bytes long")
                return
        super().data_received(data)

    def on_headers_complete(self) -> None:
        self._head_bytes, self.seconds_left = None, _NEXT_REQUEST_S
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()


def _load_routes(auth: Authenticator) -> ASGIApp:
    from stallwatch_server.app.routes import create_app

    return create_app(auth)


class HttpServer:
    def __init__(self, auth: Authenticator) -> None:
        self._most = _prepare_process()
        self._state = ServerState()
        self._open: dict[_HttpConnection, socket.socket] = {}
        self._config = uvicorn.Config(
            FastPath(auth, functools.partial(_load_routes, auth)),
            interface="asgi3",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=sys.maxsize,  # Its timer would fire after a freeze.
            ssl_certfile=auth.monitor.settings.tls_cert,
            ssl_keyfile=auth.monitor.settings.tls_key,
        )
        try:
            self._config.load()
        except OSError as error:
            raise SetupError(f"cannot use tls_cert and tls_key: {error.strerror}") from None
        # It warns of each malformed request, with which anyone could fill the disk.
        logging.getLogger("uvicorn.error").setLevel(logging.ERROR)

    async def serve_until(self, stop: asyncio.Event, listener: socket.socket) -> None:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
        listener.setblocking(False)
        async with asyncio.TaskGroup() as tasks:
            accepting = tasks.create_task(self._accept(listener, tasks))
            while not stop.is_set():
                self._state.default_headers = [(b"date", formatdate(usegmt=True).encode())]
                for connection in self._open:
                    connection.seconds_left -= 1
                self._hang_up(keep=self._most)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), 1.0)
            accepting.cancel()
            if self._state.tasks:
                await asyncio.wait(self._state.tasks, timeout=1.0)
            self._hang_up(keep=0)
        listener.close()

    async def _accept(self, listener: socket.socket, tasks: asyncio.TaskGroup) -> None:
        """Accept many connections in each turn, or a busy server would shut new callers out."""
        loop = asyncio.get_running_loop()
        while True:
            try:
                for _ in range(min(_ACCEPTED_AT_ONCE, self._most - len(self._open))):
                    accepted, client = await loop.sock_accept(listener)
                    find_uid = functools.partial(uid_of, client, accepted.getsockname())
                    state = {"find_uid": functools.cache(find_uid)}
                    connection = _HttpConnection(self._config, self._state, state)
                    self._open[connection] = accepted
                    tasks.create_task(self._start(connection, accepted))
            except OSError as error:
                _note_failure("accepting", error)
                await asyncio.sleep(0.01)
            if len(self._open) >= self._most:
                self._hang_up(keep=self._most * 9 // 10)
            await asyncio.sleep(0.01 if len(self._open) >= self._most else 0)

    async def _start(self, connection: _HttpConnection, accepted: socket.socket) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connection, accepted, ssl=self._config.ssl
            )
        except OSError as error:  # As when TLS's handshake fails, which closes it.
            _note_failure("opening", error)

    def _hang_up(self, keep: int) -> None:
        """Close the connections whose time is up, and the most silent of those beyond ``keep``."""
        self._open = {each: own for each, own in self._open.items() if own.fileno() >= 0}
        spare = len(self._open) - keep
        for index, connection in enumerate(sorted(self._open, key=lambda each: each.seconds_left)):
            if index >= spare and connection.seconds_left >= 0:
                break
            with contextlib.suppress(OSError):
                self._open[connection].shutdown(socket.SHUT_RDWR)


def _note_failure(doing: str, error: OSError) -> None:
    if is_news(doing, type(error).__name__, error.errno):
        _log.debug("%s a connection failed", doing, exc_info=error)


def _prepare_process() -> int:
    """Tune the process for many nodes, and say how many connections it can hold."""
    # Every read and write lets go of the GIL, and waits this long for it while a thread diagnoses.
    sys.setswitchinterval(0.0002)
    gc.set_threshold(50_000, 20, 20)  # Reports make garbage without cycles.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(descriptors - _DESCRIPTORS_SPARED, descriptors // 2)
