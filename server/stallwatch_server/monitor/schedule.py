"""The monitor's background work, and when each part of it runs."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import ThreadPoolExecutor

from stallwatch_server.monitor.monitor import Monitor
from stallwatch_server.monitor.watched import WatchedJob

_log = logging.getLogger(__name__)

_TICK_S = 0.1
_OVER_S = 5.0
_REST = 3.0
"""Seconds of rest for each second of routine diagnosis. Reports need most of the time."""
_PLAN_HOLDS_S = 0.3
_SLICE_S = 0.01
_RANKS_FREED_AT_ONCE = 1024
_DEAF_S = 2.0
_WARN_EVERY_S = 600.0
_DRAIN_S = 5.0


@contextlib.asynccontextmanager
async def running(monitor: Monitor, *more: Coroutine[None, None, None]) -> AsyncIterator[None]:
    """On leaving, the jobs are diagnosed once more and the outbox has a few seconds to drain."""
    work = [_Diagnoser(monitor).run(), monitor.outbox.run(), *more]
    # A task that dies takes the server with it: one that looks well but pages nobody is worse.
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(coroutine) for coroutine in work]
        yield
        tasks[0].cancel()
        for job in monitor.jobs.values():
            is_behind = job.pacing.has_news or job.is_examined
            if not job.is_leaving and is_behind:
                monitor.examine(job, time.monotonic())
            monitor.store_evidence(job, at_once=True)
        await monitor.outbox.drain(_DRAIN_S)
        await monitor.journal.flushed(2.0)
        for task in tasks:
            task.cancel()


def _due_at(job: WatchedJob, interval_s: float) -> float:
    if job.is_leaving or job.is_examined:
        return math.inf
    if job.is_over and not job.pacing.has_news:
        return job.pacing.diagnosed_at + max(_OVER_S, 50 * job.pacing.cost_s)
    return job.pacing.due_at(job.book.has_open, interval_s)


class _Diagnoser:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._awake_at = time.monotonic()
        self._warned_at = -math.inf
        self._threads = ThreadPoolExecutor(2, "diagnosis")
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> None:
        async with self._tasks:
            await self._keep_planning()

    async def _keep_planning(self) -> None:
        monitor, tidied_at = self._monitor, 0.0
        while True:
            now = self._awake_at  # Any leap since then has yet to be allowed for.
            if now - tidied_at >= 1.0:
                tidied_at = now
                monitor.tidy(now)
            times = {job: _due_at(job, monitor.interval_s) for job in monitor.jobs.values()}
            due = [job for job, due_at in times.items() if due_at <= now]
            due.sort(key=lambda job: (not job.pacing.is_ripe, times[job]))
            if await self._work_through(due, now + _PLAN_HOLDS_S):
                await self._pause(_TICK_S)

    async def _work_through(self, due: list[WatchedJob], until: float) -> bool:
        """False if time ran out: another job may have become more urgent than the rest."""
        monitor, rested_at = self._monitor, time.monotonic()
        for job in due:
            if monitor.jobs.get(job.id) is not job or job.is_leaving:
                continue
            if job.is_costly:
                job.is_examined, job.may_page = True, job.pacing.is_ripe
                self._tasks.create_task(self._examine_aside(job))
                continue
            rest = 0.0 if job.pacing.is_ripe else _REST
            monitor.examine(job, time.monotonic())
            if (spent := time.monotonic() - rested_at) > _SLICE_S:
                await self._pause(min(rest * spent, _TICK_S))
                if (rested_at := time.monotonic()) > until:
                    return False
        return True

    async def _examine_aside(self, job: WatchedJob) -> None:
        outdated = list(job.view.ranks.values()) if job.view else []
        await self._monitor.examine_aside(job, self._threads)
        job.is_examined = job.may_page = False
        while outdated:  # Freeing them all at once would hold up the page.
            await asyncio.sleep(_SLICE_S)
            del outdated[-_RANKS_FREED_AT_ONCE:]

    async def _pause(self, seconds: float) -> None:
        """Sleep, and notice if the process was stopped or too busy to hear reports meanwhile."""
        await asyncio.sleep(seconds)
        monitor, now = self._monitor, time.monotonic()
        frozen_s = now - self._awake_at - seconds
        late, monitor.queued_s = max(monitor.queued_s, frozen_s), 0.0
        monitor.lag_s = max(late, monitor.lag_s * 0.95)
        self._awake_at = now
        if late > _DEAF_S:
            if now - self._warned_at > _WARN_EVERY_S:
                self._warned_at = now
                _log.warning("the server is %.1f s behind, and awaits fresh reports", late)
            for job in monitor.jobs.values():
                job.deaf_at = now
                # One that was already overdue had fallen silent by itself.
                if frozen_s > _DEAF_S and job.diagnosis.state != "unknown":
                    job.missed_at = now
                job.heard_at = min(now, job.heard_at + late)
