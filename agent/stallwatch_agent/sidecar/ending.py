"""Ends this node's part of a job that asked for it."""

import logging
import os
import signal
from collections.abc import Callable

from stallwatch_agent.process import procfs
from stallwatch_agent.sidecar.discovery import Discovery
from stallwatch_agent.sidecar.handles import Handle
from stallwatch_agent.sidecar.other_jobs import environment_of, holds_another_job, own_family
from stallwatch_agent.sidecar.settings import Settings
from stallwatch_agent.wire.report import EndOrder

_log = logging.getLogger(__name__)
_ENDED_STATUS = 124
_SAVING_TAKES_S = 15.0


def is_allowed(order: EndOrder, settings: Settings) -> bool:
    """Whether the job's own options ask for that order. The server may be wrong."""
    options = settings.job.options
    asked_for = {options.on_stall, options.on_exit_hang}
    if options.on_stall != "notify":
        asked_for.add("kill")
    is_meant = order.action in asked_for and order.restarts == settings.job.restarts
    _log.info("the server's order to %s is %s", order.action, "taken" if is_meant else "ignored")
    return is_meant


def tell_runners(order: EndOrder, discovery: Discovery) -> None:
    status = order.status if order.action == "finish" else None
    for command in discovery.commands:
        command.tell_run(action=order.action, status=_ENDED_STATUS if status is None else status)


def may_begin(order: EndOrder, discovery: Discovery, is_writing: Callable[[int], bool]) -> bool:
    if order.action != "finish":
        return True
    ranks = [w for w in discovery.processes if w.exited_at is None and w.process is not None]
    return all(rank.has_ended() and not is_writing(rank.handle.pid) for rank in ranks)


class Termination:
    """Sends SIGTERM once the evidence is saved, and SIGKILL after the grace period."""

    def __init__(
        self, order: EndOrder, discovery: Discovery, settings: Settings, now: float
    ) -> None:
        self._discovery = discovery
        self._settings = settings
        self._targets: dict[int, Handle] = {}
        self._ordered_at = now
        # The scheduler ends a job that it requeues; ended sooner, it would be over for good.
        self._delay_s = settings.options.grace if order.action == "requeue" else 0.0
        self._agreed_at: float | None = None
        self._terminated_at: float | None = None
        tell_runners(order, discovery)

    def proceed(self, now: float) -> None:
        self._gather()
        commands = self._discovery.commands
        is_agreed = all(each.told.may_be_ended or each.runner.state() == "X" for each in commands)
        if self._agreed_at is None and (is_agreed or now > self._ordered_at + _SAVING_TAKES_S):
            self._agreed_at = now
        if self._agreed_at is None or now < self._agreed_at + self._delay_s:
            return
        if self._terminated_at is None:
            self._terminated_at = now
            self._gather_orphans()
            self._signal(signal.SIGTERM)
            self._signal(signal.SIGCONT)
        elif now >= self._terminated_at + self._settings.options.grace:
            self._gather_orphans()
            self._signal(signal.SIGKILL)

    def is_done(self) -> bool:
        return all(handle.state() == "X" for handle in self._targets.values())

    def _gather(self) -> None:
        watched = [*self._discovery.processes, *self._discovery.commands]
        roots = {each.handle.pid: each.handle for each in watched} | self._targets
        seen: set[int] = set()
        for root in roots.values():
            if root.pid not in seen and root.state() != "X":
                seen.update(own_family(root.pid))
        for pid in seen:
            self._add(pid)

    def _gather_orphans(self) -> None:
        """Find those whose parent has gone, by the variables that ``run`` gave the command."""
        marks = {
            "STALLWATCH_JOB_ID": self._settings.job_id,
            "STALLWATCH_SERVER": self._settings.options.server,
        }
        for pid in set(procfs.numbered("/proc")) - self._targets.keys():
            variables = environment_of(pid)
            is_marked = marks.items() <= variables.items() and "STALLWATCH_RUNNER" in variables
            # A tmux server, say, would take the other job with it.
            if is_marked and not holds_another_job(pid):
                self._add(pid)

    def _add(self, pid: int) -> None:
        is_runner = any(pid == command.runner.pid for command in self._discovery.commands)
        if pid not in self._targets and not is_runner and not _belongs_to_a_sidecar(pid):
            self._targets[pid] = Handle(pid)

    def _signal(self, number: signal.Signals) -> None:
        _log.info("sending %s to the processes %s", number.name, sorted(self._targets))
        for handle in self._targets.values():
            handle.send(number)


def _belongs_to_a_sidecar(pid: int) -> bool:
    stat = procfs.stat(pid)
    is_own_child = stat is not None and stat.parent == os.getpid()
    return is_own_child or "stallwatch_agent.sidecar" in procfs.read_mapped(pid, "cmdline")
