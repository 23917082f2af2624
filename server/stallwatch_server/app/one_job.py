"""The monitor as the embedded server runs it: for one job, beside its ``run`` and after it."""

import asyncio
import contextlib
import json
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from pydantic import ValidationError

from stallwatch_server.auth.access import SHARED, Access, Caller
from stallwatch_server.config.settings import Limits, Settings
from stallwatch_server.document import saved
from stallwatch_server.document.headlines import Json
from stallwatch_server.document.model import read_document
from stallwatch_server.monitor.monitor import Monitor
from stallwatch_server.monitor.schedule import running
from stallwatch_server.monitor.watched import WatchedJob, undelivered
from stallwatch_server.store.journal import Journal

_REPORTS_PER_NODE_SECOND = 200
_FIRST_TRIES_S = 5.0
_RETRIES_S = 600.0
_SILENCE_BORNE_S = 30.0


def serve_one_job(order: Json) -> None:
    logging.getLogger().addHandler(logging.NullHandler())
    logging.captureWarnings(True)
    settings, problems = _settings(order)
    asyncio.run(_OneJob(settings, order, problems).serve())


def _settings(order: Json) -> tuple[Settings, list[str]]:
    """A webhook that cannot be used must not cost the job its diagnosis."""
    basics = {
        "public_url": (order.get("upstream") or order).get("url"),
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


def _questions() -> asyncio.Queue[Json | None]:
    """Those of ``run``, and ``None`` once it has gone."""
    queue: asyncio.Queue[Json | None] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def listen() -> None:
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            try:
                for line in sys.stdin.buffer:
                    loop.call_soon_threadsafe(queue.put_nowait, json.loads(line))
            finally:
                loop.call_soon_threadsafe(queue.put_nowait, None)

    threading.Thread(target=listen, daemon=True).start()
    return queue


class _OneJob:
    job: WatchedJob

    def __init__(self, settings: Settings, order: Json, problems: list[str]) -> None:
        self._order = order
        self._problems = problems
        self._monitor = Monitor(settings, Journal(), is_central=False)
        self._catch_up: Callable[[], Awaitable[None]] = self._diagnose

    async def serve(self) -> None:
        monitor, stop = self._monitor, asyncio.Event()
        async with running(monitor), asyncio.TaskGroup() as group:
            self.job = await monitor.claim(self._order["job_id"], SHARED)
            listening = group.create_task(self._listen(stop))
            has_taken_leave = await self._answer_run()
            if not has_taken_leave:
                await self._watch_without_run()
            stop.set()
            await listening
            await self._catch_up()
            self.job.is_leaving = True  # Its silence means nothing from now on.
            is_retrying = await self._answer()
            if not has_taken_leave:
                await self._save()
            if is_retrying:
                await monitor.outbox.drain(_RETRIES_S)
                await self._save(only_over_its_own=True)
            os._exit(0)  # The job's user may be waiting, and nothing is left to tidy.

    async def _listen(self, stop: asyncio.Event) -> None:
        order, monitor = self._order, self._monitor
        if order.get("upstream"):
            from stallwatch_server.app.relay import Relay

            relay = Relay(monitor, self.job, order["upstream"])
            self._catch_up = relay.poll
            await relay.follow(stop)
            return
        from stallwatch_server.app.serving import HttpServer, prepare_process

        callers = {
            order["report_token"]: Caller("the job", frozenset(["report"]), job=self.job.id),
            order["read_token"]: Caller("its owner", frozenset(["read", "admin"]), job=self.job.id),
        }
        server = HttpServer(monitor, Access(monitor.settings, callers))
        prepare_process()
        await server.serve_until(stop, socket.socket(fileno=order["listen_fd"]))

    async def _diagnose(self) -> None:
        self._monitor.examine(self.job, time.monotonic())

    async def _answer_run(self) -> bool:
        """Until it leaves. False if it was killed."""
        questions = _questions()
        while (question := await questions.get()) and not question["is_leaving"]:
            await self._catch_up()
            await self._answer()
        return question is not None

    async def _answer(self) -> bool:
        """Tell ``run`` how the pages fare, and say whether some are still waiting."""
        outbox = self._monitor.outbox
        await outbox.try_each(_FIRST_TRIES_S)
        reasons = undelivered(record.incident for record in self.job.book.records.values())
        silent = sorted({message.receiver for message, _ in outbox.waiting()})
        reasons = reasons or [f"{receiver}: it did not answer in time" for receiver in silent]
        answer = {"undelivered": self._problems + reasons, "is_retrying": bool(silent)}
        with contextlib.suppress(OSError):
            os.write(1, json.dumps(answer).encode() + b"\n")
        return bool(silent)

    async def _watch_without_run(self) -> None:
        """The job may go on, and deserves its pages and its document all the same."""
        job, told = self.job, None
        while not job.is_over and time.monotonic() - job.heard_at < _SILENCE_BORNE_S:
            document = job.document()
            incidents = [(each.id, each.kind, each.paged_at) for each in document.incidents]
            if (news := (document.job.state, incidents, len(document.stacks))) != told:
                told = news
                await self._save()
            await asyncio.sleep(0.5)

    async def _save(self, only_over_its_own: bool = False) -> None:
        """What ``run`` would have saved. A later job may have taken the same place meanwhile."""
        if self._order.get("upstream"):
            return
        document = await self.job.whole_document()
        paths = [saved.folder() / f"{self.job.id}.json", *filter(None, [self._order["save"]])]
        for path in map(Path, paths):
            with contextlib.suppress(OSError, ValueError):
                if path.exists() and not path.is_file():
                    continue
                if (
                    only_over_its_own
                    and read_document(path).job.started_at != document.job.started_at
                ):
                    continue
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                saved.write_atomically(path, document.model_dump_json(indent=1) + "\n")
