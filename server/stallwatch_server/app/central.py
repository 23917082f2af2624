"""Runs the server of ``stallwatch serve``, for a whole cluster."""

import asyncio
import errno
import fcntl
import ipaddress
import logging
import os
import signal
import socket
from pathlib import Path

from stallwatch_server.api.authenticator import Authenticator
from stallwatch_server.app.http_server import HttpServer
from stallwatch_server.auth.access import Access
from stallwatch_server.config.errors import SetupError
from stallwatch_server.config.log import open_log
from stallwatch_server.config.settings import ServerSettings, split_listen
from stallwatch_server.monitor.maintenance import maintain, restore
from stallwatch_server.monitor.monitor import Monitor
from stallwatch_server.store.database import Database
from stallwatch_server.store.durable import DurableStore

_log = logging.getLogger(__name__)


def serve(settings: ServerSettings) -> None:
    """Serve until SIGINT or SIGTERM. Raises ``SetupError``."""
    open_log(settings.log_file)
    listener = _listen(settings)
    _take_data_dir(settings.data_dir)
    host, _ = split_listen(settings.listen)
    address, port = listener.getsockname()[:2]
    if ipaddress.ip_address(address).is_unspecified:
        host = socket.gethostname()
    scheme = "https" if settings.tls_cert else "http"
    url = f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"
    settings.public_url = settings.public_url or url
    asyncio.run(_serve(settings, listener, url))


async def _serve(settings: ServerSettings, listener: socket.socket, url: str) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    database = settings.database.get_secret_value() if settings.database else None
    store = DurableStore(Database(database, settings.data_dir))
    monitor = Monitor(settings, store)
    server = HttpServer(Authenticator(monitor, Access(settings)))
    await restore(monitor, store)
    async with monitor.running(maintain(monitor, store)):
        _log.info("listening on %s", url)
        if settings.shadow:
            _log.info("shadow mode: pages are recorded and not sent")
        elif not monitor.outbox.queues:
            _log.info("no receiver is set, so nobody will be paged: pass --webhook or --config")
        await server.serve_until(stop, listener)
    store.close()
    if waiting := len(monitor.outbox.waiting()):
        _log.warning("%d messages are undelivered, and will be sent after the next start", waiting)


def _listen(settings: ServerSettings) -> socket.socket:
    host, port = split_listen(settings.listen)
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not settings.is_guarded and not ipaddress.ip_address(address[0]).is_loopback:
            raise SetupError(
                f"listening on {settings.listen} would let anyone read and report jobs. Pass "
                "--munge, or --report-token-file and --read-token-file, or listen on 127.0.0.1."
            )
        return socket.create_server(
            address[:2], family=family, backlog=8192, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError) as error:
        number = getattr(error, "errno", None)
        reason = os.strerror(number) if number and number > 0 else "no such address"
        raise SetupError(
            f"cannot listen on {settings.listen}: {reason}. Change --listen."
        ) from None


def _take_data_dir(folder: Path) -> None:
    """Make and lock the folder: two servers on one database would deliver each other's pages."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SetupError(f"another server uses {folder}: stop it, or change --data-dir") from None
    except OSError as error:
        reason = f"cannot use {folder}: {error.strerror}"
        # Neither a full disk nor a file system without locks is a reason to page nobody.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.ENOLCK, errno.ENOSYS):
            raise SetupError(f"{reason}. Change --data-dir.") from None
        _log.error("%s", reason)
