"""Ends this node's part of a job that asked for it."""

import signal
from collections.abc import Callable

from stallwatch import _layout as layout
from stallwatch_agent.process.tree import descendants
from stallwatch_agent.sidecar.census import Census
from stallwatch_agent.sidecar.handles import Handle
from stallwatch_agent.sidecar.settings import Settings
from stallwatch_agent.wire.report import EndOrder

UNKNOWN_STATUS = 124


def is_allowed(order: EndOrder, settings: Settings) -> bool:
    """The server may be wrong, so only what the job's own options ask for is obeyed."""
    options = settings.job.options
    is_asked_for = order.action in (options.on_stall, options.on_exit_hang)
    return is_asked_for and order.restarts == settings.job.restarts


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
    """SIGTERM, then SIGKILL for whatever outlives the grace period."""

    def __init__(self, order: EndOrder, census: Census, grace_s: float, now: float) -> None:
        self._census = census
        self._targets: dict[int, Handle] = {}
        # The scheduler ends a job that it requeues; ended sooner, it would be over for good.
        self._terminate_at: float | None = now + (grace_s if order.action == "requeue" else 0)
        self._kill_at = self._terminate_at + grace_s
        tell_runners(order, census)

    def proceed(self, now: float) -> None:
        self._gather()
        if self._terminate_at is not None and now >= self._terminate_at:
            self._terminate_at = None
            self._signal(signal.SIGTERM)
            self._signal(signal.SIGCONT)
        elif now >= self._kill_at:
            self._signal(signal.SIGKILL)

    def is_done(self) -> bool:
        return all(handle.state() == "X" for handle in self._targets.values())

    def _gather(self) -> None:
        watched = [*self._census.processes, *self._census.commands]
        runners = {command.runner.pid for command in self._census.commands}
        roots = [each.handle for each in watched] + list(self._targets.values())
        for root in [handle for handle in roots if handle.state() != "X"]:
            for pid in [root.pid, *descendants(root.pid)]:
                if pid not in self._targets and pid not in runners:
                    self._targets[pid] = Handle(pid)

    def _signal(self, number: int) -> None:
        for handle in self._targets.values():
            handle.send(number)
