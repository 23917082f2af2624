"""Samples one quiet rank and its relatives, and sums up what the samples show."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

import msgspec

from stallwatch_agent.process import sockets
from stallwatch_agent.process.completions import Completions
from stallwatch_agent.process.counters import read_counters
from stallwatch_agent.process.guard import guarded
from stallwatch_agent.process.merging import merge_relatives
from stallwatch_agent.process.python_stacks import line_and_callee
from stallwatch_agent.process.sampled_process import SampledProcess
from stallwatch_agent.process.starvation import Starvation
from stallwatch_agent.process.tree import descendants
from stallwatch_agent.wire.base import MAX_TEXT, clip
from stallwatch_agent.wire.process import MAX_HOTSPOTS, MAX_UNSEEN, Frame, Hotspot, Process

_MAX_PROCESSES = 256
_STACKS_PER_ROUND = 8
_MOST_PAUSED = 6
_LONGEST_STACK_PAUSE_S = 20.0
_POLLS_PER_WINDOW = 8
_AVERAGED_S = 10.0
_WRITER_REST_S = 5.0
_GLIMPSE_S = 2.0
_GLIMPSE_SAMPLES = 3
_SAMPLES_OF_A_SPIN = 4


class Briefing(NamedTuple):
    """What is known of a rank that cannot be seen from outside."""

    quiet_s: float
    training_thread: int | None = None
    other_ranks: Collection[int] = ()
    """A rank that has started these does not own their work."""
    is_on_device: bool = False
    """Only a few readings of its stacks tell a wait for its GPU from work."""
    folder: str = ""
    """The one from which its record names files. It may since have moved to another."""
    neighbours: Collection[int] = ()
    """The job's processes outside its world, one of which may be serving it."""
    may_pause: bool = False
    """It holds up a stall that is about to page."""


class Sampler:
    def __init__(self, pid: int, rest_factor: float) -> None:
        """Start sampling. Each sample is followed by a rest of ``rest_factor`` times its cost."""
        self._rest_factor = rest_factor
        self._pid = pid
        self._processes: dict[int, SampledProcess] = {}
        self._strangers: set[int] = set()
        """Those that it waits for and has not started: they hold its lock, or serve it."""
        self._began = self._sampled_at = time.monotonic()
        self._traffic: dict[int, int] = {}
        self._starvation = Starvation()
        self._completions = Completions()
        self._main = pid
        self._rates = [0.0] * 4
        self._quiet_s = 0.0
        self._main_ran_at = self._began
        self._worked_s: float | None = None
        self._main_worked_s: float | None = None
        self._wrote_s: float | None = None
        self._wrote_at: float | None = None
        self._longest_rest_s = 0.0
        self._stacks_due = 0.0
        self._situation: object = None
        self._hotspots: defaultdict[Frame, Counter[str]] = defaultdict(Counter)
        self._cost_s = 0.0
        self._samples = 0
        self._problems: set[str] = set()
        if counters := read_counters(pid):
            self._processes[pid] = SampledProcess(pid, counters)
        self._adopt(descendants(pid))
        self._socket_rates(1.0)

    def wait(self, stopped: Callable[[float], bool]) -> bool:
        """Let the next window pass, longer as the pause goes on; False if told to stop."""
        window = min(0.4 + (time.monotonic() - self._began) / 20, 2.0)
        if not self._is_glimpse():
            window = max(window, min(self._rest_factor * self._cost_s, 5.0))
        for _ in range(_POLLS_PER_WINDOW):
            if stopped(window / _POLLS_PER_WINDOW):
                return False
            with guarded(Starvation.__module__, "timing waits for the GIL", self._problems):
                self._starvation.poll(self._pid, self._main)
        return True

    def sample(self, briefing: Briefing) -> Process | None:
        """Take the next sample, or return ``None`` once the process is gone."""
        cpu_before = time.thread_time()
        self._main = briefing.training_thread or self._pid
        family = [self._pid, *descendants(self._pid, briefing.other_ranks)][:_MAX_PROCESSES]
        self._processes = {
            pid: process
            for pid, process in self._processes.items()
            if (pid in family or pid in self._strangers) and self._advance(process, family)
        }
        root = self._processes.get(self._pid)
        if root is None or root.dead:
            return None
        began, self._sampled_at = self._sampled_at, time.monotonic()
        seconds = self._sampled_at - began
        self._samples += 1
        processes = list(self._processes.values())
        # This comes first, since a short command may be gone once the stacks have been read.
        with guarded(Completions.__module__, "following files and children", self._problems):
            self._completions.update(root, processes, briefing.quiet_s)
        traffic = self._socket_rates(seconds)
        for process in processes:
            process.classify_threads(traffic)
        self._cost_s = time.thread_time() - cpu_before
        if self._refresh_stacks(root, processes, briefing):
            for process in processes:
                process.classify_threads(traffic)
            self._count_hotspots(root, processes)
        with guarded(Starvation.__module__, "timing waits for the GIL", self._problems):
            self._starvation.update(root, began)
        root.find_server(briefing.neighbours)
        self._note_work(processes, briefing.quiet_s, seconds)
        if briefing.may_pause:
            for process in [each for each in processes if not each.program.monitor][:_MOST_PAUSED]:
                process.take_native_stacks()
        described = self._describe(root, processes)

        blockers = [blocker for process in processes if (blocker := process.main_blocker)]
        holders = [pid for each in blockers if each.kind == "file_lock" for pid in each.pids]
        servers = [pid for each in blockers if each.kind == "socket" for pid in each.pids]
        servers += [child for server in servers for child in descendants(server)]
        self._strangers = {*holders, *servers}.difference(family)
        self._adopt([*family, *self._strangers])
        return described

    def _advance(self, process: SampledProcess, family: list[int]) -> bool:
        """Take a process's next reading. All rests on the rank's own, so that has no guard here."""
        if process.pid == self._pid:
            return process.advance(family, self._main)
        with guarded(read_counters.__module__, "reading a relative's counters", self._problems):
            return process.advance(family)
        return False

    def _is_glimpse(self) -> bool:
        return self._samples < _GLIMPSE_SAMPLES or self._sampled_at - self._began < _GLIMPSE_S

    def may_be_writing(self) -> bool:
        now = time.monotonic()
        last = self._began if self._wrote_at is None else self._wrote_at
        rested = self._sampled_at - last >= max(_WRITER_REST_S, 3 * self._longest_rest_s)
        return not rested or now - self._sampled_at > 2 * _WRITER_REST_S

    def _adopt(self, pids: list[int]) -> None:
        for pid in pids[:_MAX_PROCESSES]:
            with guarded(read_counters.__module__, "reading a new process", self._problems):
                if pid not in self._processes and (counters := read_counters(pid)):
                    self._processes[pid] = SampledProcess(pid, counters)

    def _socket_rates(self, seconds: float) -> dict[int, float]:
        opened = (
            path for each in self._processes.values() for path in each.counters.opened.values()
        )
        before, self._traffic = self._traffic, {}
        if any(map(sockets.inode_of, opened)):
            with guarded(sockets.__name__, "reading the traffic of sockets", self._problems):
                self._traffic = sockets.traffic()
        return {
            inode: (total - before[inode]) / seconds
            for inode, total in self._traffic.items()
            if total > before.get(inode, total)
        }

    def _refresh_stacks(
        self, root: SampledProcess, processes: list[SampledProcess], briefing: Briefing
    ) -> bool:
        """Take stacks ever more seldom, but at once when the rank comes to rest somewhere new."""
        now = time.monotonic()
        working = any(process.working for process in processes)
        situation = working or [(process.pid, process.main_blocker) for process in processes]
        age_s = now - self._began
        others = [
            each
            for each in processes
            if each.program.python and each is not root and each.may_have_moved(age_s / 2)
        ]
        unread = not working and not all(each.stacks_at for each in others)
        unread |= briefing.is_on_device and root.working and self._samples <= _SAMPLES_OF_A_SPIN
        if now < self._stacks_due and situation == self._situation and not unread:
            return False
        others.sort(key=lambda each: (not each.working, each.stacks_at))
        for process in [root, *others[: 2 if working else _STACKS_PER_ROUND]]:
            process.take_stacks(briefing.folder)
        pause_s = min(age_s / (10 if working else 2), _LONGEST_STACK_PAUSE_S)
        self._stacks_due = now + max(pause_s, self._rest_factor * (time.monotonic() - now))
        self._situation = situation
        return True

    def _count_hotspots(self, root: SampledProcess, processes: list[SampledProcess]) -> None:
        if root.main in root.working_threads and not self._starvation.seconds:
            stacks = [root.stacks.get(root.main)]
        else:
            stacks = [
                process.stacks.get(tid)
                for process in processes
                if process.working and process.stacks_at >= self._sampled_at
                for tid in process.working_threads
            ]
        for stack in [thread.stack for thread in stacks if thread and thread.stack]:
            frame, callee = line_and_callee(stack)
            self._hotspots[frame][callee] += 1

    def _note_work(self, processes: list[SampledProcess], quiet_s: float, seconds: float) -> None:
        if quiet_s < self._quiet_s:
            self._worked_s = self._main_worked_s = self._wrote_s = None
            self._completions = Completions()
        self._quiet_s = quiet_s
        if any(process.working for process in processes):
            self._worked_s = quiet_s
        root = self._processes[self._pid]
        if root.main in root.working_threads:
            self._main_worked_s = quiet_s
        usage = root.usages.get(root.main)
        if usage is None or usage.cpu or usage.wakes:
            self._main_ran_at = self._sampled_at
        writers = [process for process in processes if process.wrote_anything()]
        on_disk = any(
            blocker is not None and blocker.kind in ("file", "flush")
            for process in processes
            for blocker in process.blockers.values()
        )
        if writers or on_disk or any(process.transferred for process in processes):
            if self._wrote_at is not None:
                rest = self._sampled_at - self._wrote_at
                self._longest_rest_s = max(self._longest_rest_s, rest)
            self._wrote_at = self._sampled_at
        if any(process.files_open_for_writing() for process in writers):
            self._wrote_s = quiet_s

        weight = seconds / min(self._sampled_at - self._began, _AVERAGED_S)
        weight = 1.0 if weight >= 1 else -math.expm1(-weight)
        latest = [
            sum(process.total.cpu for process in processes),
            sum(process.total.read for process in processes),
            sum(process.total.written for process in processes),
            max(process.transferred for process in processes),
        ]
        self._rates = [a + weight * (b - a) for a, b in zip(self._rates, latest, strict=True)]

    def _describe(self, root: SampledProcess, processes: list[SampledProcess]) -> Process:
        relatives = [
            each.describe(None if each.pid in self._strangers else each.counters.stat.parent)
            for each in processes
            if each is not root and not each.program.monitor
        ]
        samples = sum(insides.total() for insides in self._hotspots.values())
        hottest = sorted(self._hotspots.items(), key=lambda item: -item[1].total())
        own = msgspec.structs.asdict(root.describe(None))
        problems = self._problems.union(*(each.unseen() for each in processes))
        self._problems.clear()
        cpu, read, written, transferred = self._rates
        return Process(
            **own,
            relatives=merge_relatives(relatives),
            seen_s=self._quiet_s,
            observed_s=round(self._sampled_at - self._began, 1),
            is_glimpse=self._is_glimpse(),
            may_be_writing=self.may_be_writing(),
            worked_s=self._worked_s,
            main_worked_s=self._main_worked_s,
            motionless_s=round(self._sampled_at - self._main_ran_at, 1),
            wrote_s=self._wrote_s,
            starved_s=round(self._starvation.seconds, 1),
            cpu=round(cpu, 2),
            read=round(read),
            written=round(written),
            transferred=round(transferred),
            hotspots=tuple(
                Hotspot(
                    frame=frame,
                    inside=insides.most_common(1)[0][0],
                    share=round(insides.total() / samples, 2),
                )
                for frame, insides in hottest[:MAX_HOTSPOTS]
            ),
            samples=samples,
            events=self._completions.events.totals(),
            unseen=tuple(clip(each, MAX_TEXT) for each in sorted(problems)[:MAX_UNSEEN]),
        )
