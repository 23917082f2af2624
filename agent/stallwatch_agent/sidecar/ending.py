"""Ends this node's part of a job that asked for it."""

import os
import signal
from collections.abc import Callable

from stallwatch import _layout as layout
from stallwatch_agent.process import procfs
from stallwatch_agent.sidecar.census import Census
from stallwatch_agent.sidecar.handles import Handle
from stallwatch_agent.sidecar.other_jobs import environment_of, holds_another_job, own_family
from stallwatch_agent.sidecar.settings import Settings
from stallwatch_agent.wire.report import EndOrder

UNKNOWN_STATUS = 124
_SAVING_TAKES_S = 15.0


def is_allowed(order: EndOrder, settings: Settings) -> bool:
    """The server may be wrong, so only what the job's own options ask for is obeyed."""
    options = settings.job.options
    asked_for = {options.on_stall, options.on_exit_hang}
    if options.on_stall != "notify":
        asked_for.add("kill")
    return order.action in asked_for and order.restarts == settings.job.restarts


def tell_runners(order: EndOrder, census: Census) -> None:
    status = order.status if order.action == "finish" else None
    for command in census.commands:
        command.record.write_word(layout.END_STATUS, UNKNOWN_STATUS if status is None else status)
        command.record.write_word(layout.END_ORDER, layout.END_ACTIONS.index(order.action))


def may_begin(order: EndOrder, census: Census, is_writing: Callable[[int], bool]) -> bool:
    if order.action != "finish":
        return True
    ranks = [w for w in census.processes if w.exited_at is None and w.process is not None]
    return all(rank.has_ended() and not is_writing(rank.handle.pid) for rank in ranks)


class Termination:
    """Once the evidence is saved, SIGTERM; then SIGKILL for whatever outlives the grace period."""

    def __init__(self, order: EndOrder, census: Census, settings: Settings, now: float) -> None:
        self._census = census
        self._settings = settings
        self._targets: dict[int, Handle] = {}
        self._ordered_at = now
        # The scheduler ends a job that it requeues; ended sooner, it would be over for good.
        self._delay_s = settings.grace_s if order.action == "requeue" else 0.0
        self._agreed_at: float | None = None
        self._terminated_at: float | None = None
        tell_runners(order, census)

    def proceed(self, now: float) -> None:
        self._gather()
        if self._agreed_at is None and (self._is_agreed() or self._has_waited(now)):
            self._agreed_at = now
        if self._agreed_at is None or now < self._agreed_at + self._delay_s:
            return
        if self._terminated_at is None:
            self._terminated_at = now
            self._gather_orphans()
            self._signal(signal.SIGTERM)
            self._signal(signal.SIGCONT)
        elif now >= self._terminated_at + self._settings.grace_s:
            self._gather_orphans()
            self._signal(signal.SIGKILL)

    def is_done(self) -> bool:
        return all(handle.state() == "X" for handle in self._targets.values())

    def _is_agreed(self) -> bool:
        return all(
            command.record.word(layout.END_AGREED) or command.runner.state() == "X"
            for command in self._census.commands
        )

    def _has_waited(self, now: float) -> bool:
        return now > self._ordered_at + _SAVING_TAKES_S

    def _gather(self) -> None:
        watched = [*self._census.processes, *self._census.commands]
        roots = {each.handle.pid: each.handle for each in watched} | self._targets
        seen: set[int] = set()
        for root in roots.values():
            if root.pid not in seen and root.state() != "X":
                seen.update(own_family(root.pid))
        for pid in seen:
            self._add(pid)

    def _gather_orphans(self) -> None:
        """Those whose parent has gone still have the variables that ``run`` gave the command."""
        marks = {
            "STALLWATCH_JOB_ID": self._settings.job_id,
            "STALLWATCH_SERVER": self._settings.server,
        }
        for pid in set(procfs.numbered("/proc")) - self._targets.keys():
            variables = environment_of(pid)
            is_marked = marks.items() <= variables.items() and "STALLWATCH_RUNNER" in variables
            # A tmux server, say, would take the other job with it.
            if is_marked and not holds_another_job(pid):
                self._add(pid)

    def _add(self, pid: int) -> None:
        is_runner = any(pid == command.runner.pid for command in self._census.commands)
        if pid not in self._targets and not is_runner and not _belongs_to_a_sidecar(pid):
            self._targets[pid] = Handle(pid)

    def _signal(self, number: int) -> None:
        for handle in self._targets.values():
            handle.send(number)


def _belongs_to_a_sidecar(pid: int) -> bool:
    stat = procfs.stat(pid)
    is_own_child = stat is not None and stat.parent == os.getpid()
    return is_own_child or "stallwatch_agent.sidecar" in procfs.read_mapped(pid, "cmdline")
