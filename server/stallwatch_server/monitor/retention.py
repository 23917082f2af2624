"""A central server's dealings with its database: restoring, expiring, and following replicas."""

import asyncio
import contextlib
import logging
from collections import Counter
from datetime import timedelta
from functools import partial

from stallwatch_server.config.clock import WaryClock
from stallwatch_server.config.errors import SetupError
from stallwatch_server.monitor.monitor import Monitor
from stallwatch_server.store import queries, replicas
from stallwatch_server.store.durable import DurableJournal
from stallwatch_server.store.journal import Unavailable

_log = logging.getLogger(__name__)

_REOPEN_S = 2.0
_EXCHANGE_S = 1.0
_BEATS_MISSED = 10


async def restore(monitor: Monitor, journal: DurableJournal) -> None:
    """Raises ``SetupError``. A database that is away is opened later, by ``keep_up``."""
    if snapshot := await journal.open():
        monitor.silences.load(snapshot.silences)
        for stored in snapshot.jobs:
            monitor.adopt(stored)


async def keep_up(monitor: Monitor, journal: DurableJournal) -> None:
    while not journal.is_open:
        await asyncio.sleep(_REOPEN_S)
        try:
            await restore(monitor, journal)
        except SetupError as error:
            journal.note_fault(error)
    async with asyncio.TaskGroup() as group:
        group.create_task(journal.run())
        group.create_task(_expire(monitor))
        group.create_task(_confirm_jobs(monitor))
        if journal.replica:
            group.create_task(_follow_replicas(monitor, journal.replica))


async def _expire(monitor: Monitor) -> None:
    retention, clock = monitor.settings.retention, WaryClock()
    while True:
        await asyncio.sleep(min(max(retention / 4, 0.5), 600))
        cutoff = clock.now() - timedelta(seconds=retention)
        with contextlib.suppress(Unavailable):
            await monitor.journal.query(partial(queries.delete_older, cutoff=cutoff), 60)


async def _confirm_jobs(monitor: Monitor) -> None:
    """A job that first reported while the database was away may have a past in it."""
    while True:
        await asyncio.sleep(_EXCHANGE_S)
        with contextlib.suppress(Unavailable):
            for job in [job for job in monitor.jobs.values() if not job.is_confirmed]:
                stored = await monitor.journal.take_job(job.id, job.owner)
                job.is_confirmed = True
                if stored and monitor.jobs.get(job.id) is job:
                    monitor.adopt(stored)


async def _follow_replicas(monitor: Monitor, replica: str) -> None:
    beats: dict[str, int] = {}
    missed: Counter[str] = Counter()
    while True:
        await asyncio.sleep(_EXCHANGE_S)
        jobs, edits = dict(monitor.jobs), monitor.silences.edits
        confirmed = {job.id for job in jobs.values() if job.is_confirmed}
        dead = {name: beats[name] for name in missed if missed[name] >= _BEATS_MISSED}
        exchange = partial(replicas.exchange, replica=replica, in_memory=list(jobs), dead=dead)
        is_flushed = await monitor.journal.flushed(1.0)
        try:
            news = await monitor.journal.query(exchange)
        except Unavailable:
            missed.clear()
            continue
        assert news is not None
        if news.beats and not beats:
            _check_shared_key(monitor)
        missed = Counter({k: missed[k] + 1 for k, n in news.beats.items() if beats.get(k) == n})
        beats = news.beats
        for job_id in confirmed.intersection(news.moved):
            if monitor.jobs.get(job_id) is jobs[job_id]:
                monitor.let_go(job_id)
        # What is not yet written is newer than what was read.
        if is_flushed:
            for stored in news.inherited:
                if stored.document.job.id not in monitor.jobs:
                    monitor.adopt(stored)
            if edits == monitor.silences.edits:
                monitor.silences.load(news.silences, replace=True)


def _check_shared_key(monitor: Monitor) -> None:
    if monitor.settings.is_guarded and not monitor.settings.job_token_key:
        _log.warning(
            "other servers share this database: give them all the same job_token_key, "
            "or each will refuse the jobs that move to it"
        )
