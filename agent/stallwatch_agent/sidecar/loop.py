"""Samples the job's processes and reports on them until they end, then clears up."""

import contextlib
import errno
import logging
import os
import signal
import time

from stallwatch import _node
from stallwatch_agent.process.observer import Observer
from stallwatch_agent.process.sampler import Briefing
from stallwatch_agent.sidecar import ending
from stallwatch_agent.sidecar.discovery import Discovery
from stallwatch_agent.sidecar.exits import Exits
from stallwatch_agent.sidecar.other_jobs import holds_another_job
from stallwatch_agent.sidecar.reporter import Reporter
from stallwatch_agent.sidecar.scheduler import Scheduler
from stallwatch_agent.sidecar.sender import Sender
from stallwatch_agent.sidecar.settings import Settings
from stallwatch_agent.sidecar.watched import Watched
from stallwatch_agent.wire.log_file import swallowing

_log = logging.getLogger(__name__)
_TICK_S = 0.25
_CALM_TICK_S = 0.5
"""While every rank steps. On a full node, the cost of a tick comes out of the training step."""
_SHORTEST_TICK_S = 0.05
_LONGEST_TICK_S = 2.25
_PATIENCE_S = 20.0
"""For the last report, where no ``run`` waits for it. The server may still be starting."""
_STRAGGLERS_S = 2.0


class Clock:
    """Leaves out the time for which the sidecar itself was suspended, as its job then was too."""

    def __init__(self) -> None:
        self._last = time.monotonic()
        self._now = 0.0

    def now(self) -> float:
        moment = time.monotonic()
        elapsed, self._last = moment - self._last, moment
        self._now += _TICK_S if elapsed > _LONGEST_TICK_S else elapsed
        return self._now


class Sidecar:
    def __init__(self, settings: Settings, folder: str, lock: int) -> None:
        self.discovery = Discovery(folder)
        self._sender = Sender(settings)
        self._settings = settings
        self._lock = lock
        # The folder outlasts a sidecar that is replaced, and differs between containers.
        node = f"{settings.host[:200]}-{os.fstat(lock).st_dev:x}-{os.fstat(lock).st_ino:x}"
        self._reporter = Reporter(settings, self.discovery, node)
        self._observer = Observer()
        self._scheduler = Scheduler(settings.job.scheduler_id)
        self._clock = Clock()
        self._exits = Exits(self._clock.now)
        self._termination: ending.Termination | None = None
        self._over_at: float | None = None
        self._ranks: list[Watched] = []

    def _on_signal(self, number: int, _: object) -> None:
        """Note that the scheduler cancels, is about to stop or has resumed all of the job."""
        if number in (signal.SIGTSTP, signal.SIGCONT):
            self._reporter.is_suspending = number == signal.SIGTSTP
        else:
            self._reporter.cancelled_ns = time.monotonic_ns()

    def run(self) -> None:
        _log.info("watching %s in %s", self._settings.job_id, self.discovery.folder)
        for number in (signal.SIGTSTP, signal.SIGCONT, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        while True:
            now = self._clock.now()
            self._tick(now)
            if self._is_over(now) and self._finish():
                _log.info("the job has left this node")
                self._observer.close()
                return
            self._sleep(now)

    def _tick(self, now: float) -> None:
        self._keep_folder()
        was_stopped = any(rank.stopped_at is not None for rank in self._ranks)
        self.discovery.update(now)
        earlier, ranks = self._ranks, self.discovery.ranks(now)
        self._ranks, script = ranks, self.discovery.script
        is_new = len(ranks) > 1 and script not in earlier
        if script and not script.steps and (is_new or self._sender.reply.has_active_world):
            script.resume(now)  # Until now, it has been waiting for ranks.
        for gone in set(earlier).difference(ranks):
            self._observer.forget(gone.handle.pid)
        is_resumed = was_stopped and all(rank.stopped_at is None for rank in ranks)
        for rank in ranks:
            if rank.exited_at is None:
                if is_resumed:
                    rank.resume(now)
                rank.follow_output(now, [command.runner.pid for command in self.discovery.commands])
                self._observe(rank, now)
        if ranks:
            self._reporter.keep_watch(ranks, now)
        self._obey(now)
        if (
            not self.discovery.commands and not self._termination
        ):  # Otherwise `run` hears the signal.
            self._scheduler.explain_exits(ranks)
        self._reporter.cancelled_ns = self._scheduler.cancelled_ns or self._reporter.cancelled_ns
        has_failed = self._sender.failures > 0
        is_due = self._sender.is_due_to_retry() if has_failed else self._reporter.is_due(ranks, now)
        if (ranks or self.discovery.commands) and is_due:
            self._sender.send(self._reporter.make(ranks, now, self._sender.reply.interval_s))
        if has_failed or self._reporter.is_eventful(ranks, now):
            for command in self.discovery.commands:
                command.tell_run(alerted_ns=time.monotonic_ns())

    def _observe(self, rank: Watched, now: float) -> None:
        pid = rank.handle.pid
        is_only_a_driver = not (rank.facts.framework or rank.steps)
        if is_only_a_driver and rank.is_unusually_quiet(now) and holds_another_job(pid):
            rank.resume(now)  # It waits for a job that is watched in its own right.
        if rank.is_worth_observing(now):
            self._observer.watch(pid, self._briefing(rank, now))
            rank.take_observation(self._observer.latest(pid), now)
        else:
            self._observer.forget(pid)
            rank.take_observation(None, now)

    def _briefing(self, rank: Watched, now: float) -> Briefing:
        own = {each.handle.pid for each in self._ranks if each.is_in_world_of(rank)}
        alive = {each.handle.pid for each in self.discovery.processes if each.exited_at is None}
        is_asked = rank.handle.pid in self._sender.reply.native_stacks_of
        return Briefing(
            quiet_s=rank.quiet_s(now),
            training_thread=rank.training_thread(),
            other_ranks={each.handle.pid for each in self._ranks if each is not rank},
            is_on_device=rank.is_on_device,
            folder=next((each.folder for each in rank.record.sites.entries.values()), ""),
            neighbours=alive - own - rank.ancestors - {rank.handle.pid},
            may_pause=is_asked and rank.is_unusually_quiet(now) and rank.stopped_at is None,
        )

    def _obey(self, now: float) -> None:
        order = self._sender.reply.end
        is_ordered = order and not self._termination and ending.is_allowed(order, self._settings)
        if order and is_ordered and ending.may_begin(order, self.discovery, self._observer.writing):
            self._termination = ending.Termination(order, self.discovery, self._settings, now)
            self._reporter.was_ended = True
        if self._termination:
            self._termination.proceed(now)

    def _keep_folder(self) -> None:
        """Make a deleted folder again. Open records survive, but later ranks need it."""
        if os.fstat(self._lock).st_nlink == 0:
            with swallowing(OSError, "cannot make the folder again"):
                lock = _node.open_folder(self.discovery.folder)
                _node.try_to_lock(lock)
                os.dup2(lock, self._lock)
                os.close(lock)
            self.discovery.note(
                f"{self.discovery.folder} was deleted; processes that had started are still watched"
            )

    def _sleep(self, now: float) -> None:
        discovery, ranks = self.discovery, self._ranks
        self._exits.follow([*discovery.processes, *discovery.commands])
        if any(command.exited_at is not None for command in discovery.commands):
            tick_s = _SHORTEST_TICK_S
        elif ranks and all(rank.under_way_s(now) and not rank.quiet_s(now) for rank in ranks):
            tick_s = _CALM_TICK_S
        else:
            # Waking just when a report falls due makes up for the calm tick before a hang.
            due_s = self._reporter.next_due_at(ranks, now) - now
            tick_s = min(max(due_s, _SHORTEST_TICK_S), _TICK_S)
        self._exits.sleep(tick_s)

    def _is_over(self, now: float) -> bool:
        discovery = self.discovery
        if discovery.is_expecting():
            return False
        if self._termination and not self._termination.is_done():
            return False
        if not discovery.commands:
            return all(watched.exited_at is not None for watched in discovery.processes)
        if not all(command.is_over() for command in discovery.commands):
            self._over_at = None
            return False
        self._over_at = now if self._over_at is None else self._over_at
        is_empty = all(rank.exited_at is not None for rank in self._ranks)
        return is_empty or now - self._over_at > _STRAGGLERS_S

    def _finish(self) -> bool:
        """Send the last report and clear up. Returns False if a newcomer got in first."""
        discovery = self.discovery
        patience_s = max((c.told.patience_s for c in discovery.commands), default=_PATIENCE_S)
        if self._ranks or discovery.commands:
            self._sender.send(self._reporter.make(self._ranks, self._clock.now(), 0, last=True))
            self._sender.flush(min(patience_s, 60))
        order = self._sender.reply.end
        if order and ending.is_allowed(order, self._settings):
            ending.tell_runners(order, discovery)  # Another node's sidecar was quicker.
        for watched in [*discovery.processes, *discovery.commands]:
            discovery.drop(watched)
        self._ranks = []
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(discovery.folder, _node.REQUEST))
        try:
            os.rmdir(discovery.folder)
        except OSError as error:
            discovery.update(self._clock.now())
            has_newcomers = bool(
                discovery.processes or discovery.commands or discovery.is_expecting()
            )
            return error.errno != errno.ENOTEMPTY or not has_newcomers
        return True
