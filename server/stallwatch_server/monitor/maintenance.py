"""Restores a central server from its database, applies retention, and follows other replicas."""

import asyncio
import contextlib
import logging
from collections import Counter
from datetime import timedelta

from stallwatch_server.config.clock import RetentionClock
from stallwatch_server.config.errors import SetupError
from stallwatch_server.monitor.monitor import Monitor
from stallwatch_server.store import queries, replicas
from stallwatch_server.store.base import Unavailable
from stallwatch_server.store.durable import DurableStore

_log = logging.getLogger(__name__)

_REOPEN_S = 2.0
_EXCHANGE_S = 1.0
_BEATS_MISSED = 10


async def restore(monitor: Monitor, store: DurableStore) -> None:
    """Carry on with what is stored, unless the database is away. Raises ``SetupError``."""
    if snapshot := await store.open():
        monitor.silences.load(snapshot.silences)
        for stored in snapshot.jobs:
            monitor.table.adopt(stored)


async def maintain(monitor: Monitor, store: DurableStore) -> None:
    """Open the database if it was away, and then keep it up to date until cancelled."""
    while not store.is_open:
        await asyncio.sleep(_REOPEN_S)
        try:
            await restore(monitor, store)
        except SetupError as error:
            store.note_fault(error)
    async with asyncio.TaskGroup() as group:
        group.create_task(store.run())
        group.create_task(_apply_retention(monitor.settings.retention, store))
        group.create_task(_confirm_jobs(monitor, store))
        if store.replica:
            group.create_task(_follow_replicas(monitor, store))


async def _apply_retention(retention: float, store: DurableStore) -> None:
    clock = RetentionClock()
    while True:
        await asyncio.sleep(min(max(retention / 4, 0.5), 600))
        cutoff = clock.now() - timedelta(seconds=retention)
        with contextlib.suppress(Unavailable):
            await store.query(queries.delete_older, cutoff, timeout=60)


async def _confirm_jobs(monitor: Monitor, store: DurableStore) -> None:
    """Look for the past of the jobs that first reported while the database was away."""
    while True:
        await asyncio.sleep(_EXCHANGE_S)
        with contextlib.suppress(Unavailable):
            for job in [job for job in monitor.jobs.values() if not job.is_confirmed]:
                stored = await store.take_job(job.id, job.owner)
                job.is_confirmed = True
                if stored and monitor.jobs.get(job.id) is job:
                    monitor.table.adopt(stored)


async def _follow_replicas(monitor: Monitor, store: DurableStore) -> None:
    settings = monitor.settings
    beats: dict[str, int] = {}
    missed: Counter[str] = Counter()
    while True:
        await asyncio.sleep(_EXCHANGE_S)
        jobs, edits = dict(monitor.jobs), monitor.silences.edits
        confirmed = {job.id for job in jobs.values() if job.is_confirmed}
        dead = {name: beats[name] for name in missed if missed[name] >= _BEATS_MISSED}
        is_flushed = await store.flushed(1.0)
        try:
            news = await store.query(replicas.exchange, store.replica, list(jobs), dead)
        except Unavailable:
            missed.clear()
            continue
        if news.beats and not beats and settings.is_guarded and not settings.job_token_key:
            _log.warning(
                "other servers share this database: give them all the same job_token_key, "
                "or each will refuse the jobs that move to it"
            )
        missed = Counter({k: missed[k] + 1 for k, n in news.beats.items() if beats.get(k) == n})
        beats = news.beats
        for job_id in confirmed.intersection(news.moved):
            if monitor.jobs.get(job_id) is jobs[job_id]:
                monitor.table.hand_over(jobs[job_id])
        # What is not yet written is newer than what was read.
        if is_flushed:
            for stored in news.inherited.jobs:
                if stored.document.job.id not in monitor.jobs:
                    monitor.table.adopt(stored)
            if edits == monitor.silences.edits:
                monitor.silences.load(news.inherited.silences, replace=True)
