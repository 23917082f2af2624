"""The monitor's background work, and when each part of it runs."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Coroutine

from stallwatch_server.monitor import Monitor
from stallwatch_server.watched import WatchedJob

_log = logging.getLogger(__name__)

_TICK_S = 0.1
_CHANGED_S, _UNCHANGED_S, _OVER_S = 0.2, 1.0, 5.0
_REST = 2.0
"""Seconds of rest for each second of diagnosis, which leaves two thirds of the time to reports."""
_SLICE_S = 0.01
_DEAF_S = 2.0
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
            if not job.is_leaving and (job.has_news or not monitor.is_central):
                monitor.examine(job, time.monotonic())
        await monitor.outbox.drain(_DRAIN_S)
        await monitor.journal.flushed(2.0)
        for task in tasks:
            task.cancel()


def _due_at(job: WatchedJob) -> float:
    pause = _CHANGED_S if job.has_news else _OVER_S if job.is_over else _UNCHANGED_S
    return job.diagnosed_at + max(pause, (1 + _REST) * job.cost_s)


class _Diagnoser:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._awake_at = time.monotonic()

    async def run(self) -> None:
        monitor, tidied_at = self._monitor, 0.0
        while True:
            await self._pause(_TICK_S)
            now = time.monotonic()
            due = [j for j in monitor.jobs.values() if not j.is_leaving and _due_at(j) <= now]
            # Where there is more than can be done, jobs with news go first.
            due.sort(key=lambda job: (not job.has_news, job.diagnosed_at))
            spent = 0.0
            for job in due:
                if monitor.jobs.get(job.id) is not job or job.is_leaving:
                    continue
                monitor.examine(job, time.monotonic())
                spent += job.cost_s
                if spent > _SLICE_S:
                    await self._pause(_REST * min(spent, 1.0))
                    spent = 0.0
            if now - tidied_at >= 1.0:
                tidied_at = now
                monitor.tidy(now)

    async def _pause(self, seconds: float) -> None:
        """Sleep, and notice if the process was stopped or too busy to hear reports meanwhile."""
        await asyncio.sleep(seconds)
        monitor, now = self._monitor, time.monotonic()
        late = max(0.0, now - self._awake_at - seconds)
        monitor.lag_s = max(late, monitor.lag_s * 0.95)
        self._awake_at = now
        if late > _DEAF_S:
            _log.warning("the server stood still for %.1f s, and waits for fresh reports", late)
            for job in monitor.jobs.values():
                job.deaf_at = now
                job.heard_at = min(now, job.heard_at + late)
