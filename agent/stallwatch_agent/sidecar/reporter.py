"""Decides when a report is due, and makes it."""

import logging
import math
import time
from functools import partial
from typing import NamedTuple

import msgspec

from stallwatch_agent.process import procfs
from stallwatch_agent.sidecar.command import Command
from stallwatch_agent.sidecar.discovery import Discovery
from stallwatch_agent.sidecar.handles import age
from stallwatch_agent.sidecar.rank_report import report_on
from stallwatch_agent.sidecar.settings import Settings
from stallwatch_agent.sidecar.sources import RankView, Sources
from stallwatch_agent.sidecar.watched import Watched
from stallwatch_agent.wire.base import MAX_TEXT, clip
from stallwatch_agent.wire.report import VERSION, Ending, RankReport, Report

_log = logging.getLogger(__name__)
_INTERVAL_BOUNDS_S = (1.0, 60.0)
_SETTLED_AFTER_S, _SETTLED_INTERVAL_S = 30.0, 4.0
"""A job that has stepped for this long is worth fewer reports, whose cost it bears itself."""
_CONFIRM_AFTER_S = 0.45
_LONGEST_HOLD_S = 1.0
_LEDGER_BYTES = 8 * 2**20
"""Half of what a server takes by default. A report that it refused would tell it nothing."""
_FINDING_TAKES_S = 1.0
_DATA_ASKED_EVERY_S = 4.5


class _Situation(NamedTuple):
    """Whatever the server should hear when it changes."""

    events: object = None
    silent: frozenset[Watched] = frozenset()
    observed: object = None


class Reporter:
    def __init__(self, settings: Settings, discovery: Discovery, node: str) -> None:
        self._number = 0
        self.was_ended = False
        self.cancelled_ns: int | None = None
        self.is_suspending = False
        self._is_in_step = "/step_" in procfs.read("/proc/self/cgroup")
        self._settings = settings
        self._discovery = discovery
        self._node = node
        self._sources = Sources()
        self._life = time.time_ns() // 1000
        self._told = _Situation()
        self._ledgers: dict[Watched, bytes] = {}
        """As they were at the last look."""
        self._held_for: frozenset[Watched] = frozenset()
        self._held_since = self._held_until = -math.inf
        self._sent_at = self._due_at = self._asked_at = self._data_news_at = -math.inf

    def keep_watch(self, ranks: list[Watched], now: float) -> None:
        self._sources.keep_watch(partial(_views, ranks, now))

    def is_due(self, ranks: list[Watched], now: float) -> bool:
        if self._has_data_news(ranks, now):
            self._data_news_at = now
            return True
        situation = self._situation_of(ranks, now)
        if now >= self._due_at or situation.events != self._told.events:
            return True
        if situation.silent > self._told.silent:
            return not self._holds_back(situation.silent, ranks, now)
        self._held_for = frozenset()
        return situation != self._told

    def _holds_back(self, silent: frozenset[Watched], ranks: list[Watched], now: float) -> bool:
        """Whether to put a report off until a second look, since a wait counts once two agree.

        That halves the reports with which all nodes of a hung job meet the server at once.
        """
        if not self._held_for:
            self._held_since = now
        latest = self._held_since + _LONGEST_HOLD_S
        if not silent <= self._held_for and now < latest:
            # Ranks that stopped together may have been seen to stop a whole tick apart.
            followers = [r.silent_at for r in ranks if r.facts.framework and r.quiet_s(now)]
            self._held_until = min(max([now + _CONFIRM_AFTER_S, *followers]), latest)
            self._held_for, self._ledgers = silent, _read_ledgers(ranks)
        return now < self._held_until

    def _has_data_news(self, ranks: list[Watched], now: float) -> bool:
        """Whether a rank's data has news. Asking is costly, so one under way is seldom asked."""
        if now < max(self._sent_at, self._asked_at) + _DATA_ASKED_EVERY_S:
            ranks = [rank for rank in ranks if not rank.under_way_s(now)]
        else:
            self._asked_at = now
        return any(rank.data.is_news() for rank in ranks)

    def next_due_at(self, ranks: list[Watched], now: float) -> float:
        """When the next report may fall due, if no rank moves until then."""
        moments = (self._due_at, self._held_until, *(rank.silent_at for rank in ranks))
        return min((moment for moment in moments if moment > now), default=math.inf)

    def is_eventful(self, ranks: list[Watched], now: float) -> bool:
        """Whether the server may be about to find something, for all that this node can tell."""
        return (
            now - self._data_news_at < _FINDING_TAKES_S
            or all(rank.is_silent(now) and rank.is_waiting() for rank in ranks)
            or any(rank.has_ended() or rank.is_unusually_quiet(now) for rank in ranks)
        )

    def _situation_of(self, ranks: list[Watched], now: float) -> _Situation:
        return _Situation(
            events=(
                [(rank.handle.pid, rank.stage, rank.facts, rank.stopped_at) for rank in ranks],
                [(each.told.status, each.told.cancelled_ns) for each in self._discovery.commands],
                (self.was_ended, self.cancelled_ns, self.is_suspending, len(self._discovery.notes)),
                self._sources.news(),
            ),
            silent=frozenset(rank for rank in ranks if rank.is_silent(now)),
            observed=[self._observed(rank, now) for rank in ranks],
        )

    def _observed(self, rank: Watched, now: float) -> tuple[bool, bool] | None:
        """What is worth a report of its own, of all that is seen of a rank from outside.

        The stacks of a rank that waits for others explain nothing, so they go with the next one.
        A job that is to be ended sends them at once, since the server waits for them.
        """
        if rank.is_silent(now) and rank.is_waiting():
            may_be_ended = self._settings.job.options.on_stall != "notify"
            return (True, False) if may_be_ended and rank.process else None
        return rank.is_unusually_quiet(now), rank.process is None

    def make(self, ranks: list[Watched], now: float, asked_s: float, last: bool = False) -> Report:
        situation = self._situation_of(ranks, now)
        is_silent = any(rank.is_silent(now) or rank.has_ended() for rank in ranks)
        is_quiet = is_silent or any(r.is_unusually_quiet(now) or _is_starved(r) for r in ranks)
        shortest, longest = _INTERVAL_BOUNDS_S
        if not is_quiet and ranks and all(r.under_way_s(now) > _SETTLED_AFTER_S for r in ranks):
            shortest = _SETTLED_INTERVAL_S
        interval_s = min(max(asked_s / 5 if is_quiet else asked_s, shortest), longest)
        earlier, self._ledgers = self._ledgers, _read_ledgers(ranks) if is_silent else {}
        steady = {rank for rank, ledger in self._ledgers.items() if ledger == earlier.get(rank)}
        is_confirmed = all(
            rank in steady and now >= rank.silent_at + _CONFIRM_AFTER_S for rank in self._ledgers
        )
        needs_confirming = not is_confirmed and situation != self._told
        self._due_at = now + (_CONFIRM_AFTER_S if needs_confirming else interval_s)
        self._told, self._held_for, self._sent_at = situation, frozenset(), now
        self._number += 1

        distinct: dict[bytes, int] = {}
        entries, room = [], _LEDGER_BYTES
        for rank in ranks:
            ledger = self._ledgers.get(rank)
            if ledger and ledger not in distinct and len(ledger) <= room:
                distinct[ledger], room = len(distinct), room - len(ledger)
            index = distinct.get(ledger or b"")
            entry = report_on(rank, now, index, self._status_of(rank), rank in steady)
            if ledger and index is None:
                blind = (*entry.blind[:15], "its operations are too many to report")
                entry = msgspec.structs.replace(entry, blind=blind, waiting=False)
            entries.append(entry)
        _log.info("reporting %s", "; ".join(map(_describe, entries)) or "no rank")
        return Report(
            version=VERSION,
            job=self._settings.job,
            node=self._node,
            host=self._settings.host,
            sidecar=self._life,
            number=self._number,
            interval_s=interval_s,
            last=last,
            # Under cgroups, SLURM kills all that is left in a step when its tasks have ended.
            may_fall_silent=self.is_suspending
            or (self._is_in_step and not self._discovery.commands),
            runs_script=any(each.is_script for each in self._discovery.commands),
            ranks=tuple(entries),
            ledgers=tuple(map(msgspec.Raw, distinct)),
            ending=self._ending(self._discovery.commands),
            notes=tuple(clip(note, MAX_TEXT) for note in self._discovery.notes),
            evidence=self._sources.gather(partial(_views, ranks, now), is_quiet or last),
        )

    def _status_of(self, rank: Watched) -> int | None:
        if rank.exited_at is None:
            return None
        if rank.facts.stage == "exited":
            return rank.facts.asked_status
        for command in self._discovery.commands:
            if command.handle.pid == rank.handle.pid and command.told.status is not None:
                return command.told.status
        return rank.handle.status()

    def _ending(self, commands: list[Command]) -> Ending | None:
        moments = [self.cancelled_ns, *(command.told.cancelled_ns for command in commands)]
        cancelled_ns = max((moment for moment in moments if moment), default=None)
        status = None
        if commands and all(command.is_over() for command in commands):
            status = next(filter(None, (command.status() for command in commands)), 0)
        if status is None and cancelled_ns is None and not self.was_ended:
            return None
        _log.info("the job is ending (status %s, cancelled: %s)", status, bool(cancelled_ns))
        return Ending(
            status=status,
            cancelled_s=None if cancelled_ns is None else age(cancelled_ns),
            by_stallwatch=self.was_ended,
            whole_job=any(command.told.whole_job for command in commands),
        )


def _views(ranks: list[Watched], now: float) -> list[RankView]:
    return [
        RankView(
            *rank.place,
            pid=rank.handle.pid,
            own_pid=rank.facts.pid,
            quiet_s=rank.quiet_s(now),
            gpu=rank.facts.gpu,
            ras_address=rank.facts.ras_address,
        )
        for rank in ranks
    ]


def _read_ledgers(ranks: list[Watched]) -> dict[Watched, bytes]:
    return {rank: msgspec.json.encode(rank.ledger()) for rank in ranks if rank.facts.framework}


def _describe(rank: RankReport) -> str:
    """Sum a rank up for the log, in words that stay the same while it does."""
    traits = {"stopped": rank.stopped, "silent": rank.ledger is not None, "sampled": rank.process}
    state = ", ".join([rank.stage, *(word for word, holds in traits.items() if holds)])
    return f"rank {rank.rank} (pid {rank.pid}, {rank.framework or 'no framework'}) {state}"


def _is_starved(rank: Watched) -> bool:
    return rank.process is not None and rank.process.starved_s > 0
