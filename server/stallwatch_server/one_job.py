"""The monitor as the embedded server runs it: for one job, until stdin closes."""

import asyncio
import contextlib
import logging
import os
import socket
import threading

from pydantic import ValidationError

from stallwatch_server.access import SHARED, Access, Caller
from stallwatch_server.headlines import Json
from stallwatch_server.monitor import Monitor
from stallwatch_server.schedule import running
from stallwatch_server.settings import Limits, Settings
from stallwatch_server.store.journal import Journal
from stallwatch_server.watched import undelivered

_REPORTS_PER_NODE_SECOND = 200


def serve_one_job(order: Json) -> list[str]:
    """Returns why pages have not arrived."""
    logging.getLogger().addHandler(logging.NullHandler())
    logging.captureWarnings(True)
    settings, problems = _settings(order)
    if log := order.get("log_file"):
        logging.basicConfig(filename=log, level=logging.WARNING, force=True)
    return problems + asyncio.run(_serve(settings, order))


def _settings(order: Json) -> tuple[Settings, list[str]]:
    """A webhook that cannot be used must not cost the job its diagnosis."""
    basics = {
        "public_url": (order.get("upstream") or order).get("url"),
        "notices": bool(order.get("notices")),
        "limits": Limits(reports_per_node_second=_REPORTS_PER_NODE_SECOND),
    }
    paging = {key: order.get(key) or None for key in ("webhook", "webhook_secret")}
    try:
        return Settings.model_validate(basics | paging), []
    except ValidationError as error:
        reasons = [
            f"{e['loc'][0]} {e['msg'].removeprefix('Value error, ')}" for e in error.errors()
        ]
        return Settings.model_validate(basics), reasons


def _when_stdin_closes() -> asyncio.Event:
    closed, loop = asyncio.Event(), asyncio.get_running_loop()

    def wait() -> None:
        with contextlib.suppress(OSError):
            while os.read(0, 4096):
                pass
        loop.call_soon_threadsafe(closed.set)

    threading.Thread(target=wait, daemon=True).start()
    return closed


async def _serve(settings: Settings, order: Json) -> list[str]:
    stop = _when_stdin_closes()
    monitor = Monitor(settings, Journal(), is_central=False)
    job_id = order["job_id"]
    async with running(monitor):
        job = await monitor.claim(job_id, SHARED)
        if order.get("upstream"):
            from stallwatch_server.relay import relay

            await relay(monitor, job, order["upstream"], stop)
        else:
            from stallwatch_server.serving import HttpServer, prepare_process

            callers = {
                order["report_token"]: Caller("the job", frozenset(["report"]), job=job_id),
                order["read_token"]: Caller("its owner", frozenset(["read", "admin"]), job=job_id),
            }
            server = HttpServer(monitor, Access(settings, callers))
            prepare_process()
            await server.serve_until(stop, socket.socket(fileno=order["listen_fd"]))
    reasons = undelivered(record.incident for record in job.book.records.values())
    silent = {message.receiver for message, _ in monitor.outbox.waiting()}
    return reasons or [f"{receiver}: it did not answer in time" for receiver in sorted(silent)]
