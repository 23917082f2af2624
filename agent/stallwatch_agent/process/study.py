"""All that is learnt about one quiet rank and its relatives, one sample after another."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable

import msgspec

from stallwatch_agent.process import sockets
from stallwatch_agent.process.counters import read_counters
from stallwatch_agent.process.merging import merge_relatives
from stallwatch_agent.process.starvation import Starvation
from stallwatch_agent.process.subject import Subject
from stallwatch_agent.process.tree import descendants
from stallwatch_agent.wire.base import MAX_TEXT, clip
from stallwatch_agent.wire.process import MAX_HOTSPOTS, MAX_UNSEEN, Frame, Hotspot, Process

_MAX_SUBJECTS = 256
_STACKS_PER_ROUND = 8
_LONGEST_STACK_PAUSE_S = 20.0
_GLANCES = 8
_AVERAGED_S = 10.0
_WRITER_REST_S = 5.0
_GOOD_LOOK_S = 2.0
_GOOD_LOOK_SAMPLES = 3


class Study:
    def __init__(self, pid: int, thrift: float) -> None:
        """Each reading is followed by a rest of at least ``thrift`` times what it cost."""
        self._thrift = thrift
        self._pid = pid
        self._subjects: dict[int, Subject] = {}
        self._strangers: set[int] = set()
        self._began = self._sampled_at = time.monotonic()
        self._traffic: dict[int, int] = {}
        self._starvation = Starvation()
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
        self._adopt([pid, *descendants(pid)])
        self._socket_rates(1.0)

    def wait(self, stopped: Callable[[float], bool]) -> bool:
        """Let the next window pass, longer as the pause goes on; False if told to stop."""
        window = min(0.4 + (time.monotonic() - self._began) / 20, 2.0)
        if not self._is_glimpse():
            window = max(window, min(self._thrift * self._cost_s, 5.0))
        for _ in range(_GLANCES):
            if stopped(window / _GLANCES):
                return False
            self._starvation.glance(self._pid)
        return True

    def sample(self, quiet_s: float) -> Process | None:
        """``None`` once the process is gone."""
        cpu_before = time.thread_time()
        family = [self._pid, *descendants(self._pid)][:_MAX_SUBJECTS]
        self._subjects = {
            pid: subject
            for pid, subject in self._subjects.items()
            if (pid in family or pid in self._strangers) and subject.advance(family)
        }
        root = self._subjects.get(self._pid)
        if root is None or root.dead:
            return None
        began, self._sampled_at = self._sampled_at, time.monotonic()
        seconds = self._sampled_at - began
        self._samples += 1
        subjects = list(self._subjects.values())
        traffic = self._socket_rates(seconds)
        for subject in subjects:
            subject.judge(traffic)
        self._cost_s = time.thread_time() - cpu_before
        if self._refresh_stacks(root, subjects):
            for subject in subjects:
                subject.judge(traffic)
            self._count_hotspots(root, subjects)
        self._starvation.update(root, began)
        self._note_work(subjects, quiet_s, seconds)
        process = self._describe(root, subjects)

        self._strangers = {
            holder
            for subject in subjects
            if (blocker := subject.main_blocker) and blocker.kind == "file_lock"
            for holder in blocker.pids
            if holder not in family
        }
        self._adopt([*family, *self._strangers])
        return process

    def _is_glimpse(self) -> bool:
        return self._samples < _GOOD_LOOK_SAMPLES or self._sampled_at - self._began < _GOOD_LOOK_S

    def may_be_writing(self) -> bool:
        now = time.monotonic()
        last = self._began if self._wrote_at is None else self._wrote_at
        rested = self._sampled_at - last >= max(_WRITER_REST_S, 3 * self._longest_rest_s)
        return not rested or now - self._sampled_at > 2 * _WRITER_REST_S

    def _adopt(self, pids: list[int]) -> None:
        for pid in pids[:_MAX_SUBJECTS]:
            if pid not in self._subjects and (counters := read_counters(pid)):
                self._subjects[pid] = Subject(pid, counters)

    def _socket_rates(self, seconds: float) -> dict[int, float]:
        opened = (
            path for each in self._subjects.values() for path in each.counters.opened.values()
        )
        before = self._traffic
        self._traffic = sockets.traffic() if any(map(sockets.inode_of, opened)) else {}
        return {
            inode: (total - before[inode]) / seconds
            for inode, total in self._traffic.items()
            if total > before.get(inode, total)
        }

    def _refresh_stacks(self, root: Subject, subjects: list[Subject]) -> bool:
        """Take stacks ever more seldom, but at once when the rank comes to rest somewhere new."""
        now = time.monotonic()
        working = any(subject.working for subject in subjects)
        situation = working or [(subject.pid, subject.main_blocker) for subject in subjects]
        age_s = now - self._began
        others = [
            each
            for each in subjects
            if each.program.python and each is not root and each.may_have_moved(age_s / 2)
        ]
        unread = not working and not all(each.stacks_at for each in others)
        if now < self._stacks_due and situation == self._situation and not unread:
            return False
        others.sort(key=lambda each: (not each.working, each.stacks_at))
        for subject in [root, *others[: 2 if working else _STACKS_PER_ROUND]]:
            subject.take_stacks()
        pause_s = min(age_s / (10 if working else 2), _LONGEST_STACK_PAUSE_S)
        self._stacks_due = now + max(pause_s, self._thrift * (time.monotonic() - now))
        self._situation = situation
        return True

    def _count_hotspots(self, root: Subject, subjects: list[Subject]) -> None:
        if self._pid in root.working_threads and not self._starvation.seconds:
            stacks = [root.stacks.get(self._pid)]
        else:
            stacks = [
                subject.stacks.get(tid)
                for subject in subjects
                if subject.working and subject.stacks_at >= self._sampled_at
                for tid in subject.working_threads
            ]
        for stack in [thread.stack for thread in stacks if thread and thread.stack]:
            frame = next((frame for frame in stack if frame.user), stack[0])
            self._hotspots[frame]["" if frame is stack[0] else stack[0].function] += 1

    def _note_work(self, subjects: list[Subject], quiet_s: float, seconds: float) -> None:
        if quiet_s < self._quiet_s:
            self._worked_s = self._main_worked_s = self._wrote_s = None
        self._quiet_s = quiet_s
        if any(subject.working for subject in subjects):
            self._worked_s = quiet_s
        if self._pid in self._subjects[self._pid].working_threads:
            self._main_worked_s = quiet_s
        effort = self._subjects[self._pid].efforts.get(self._pid)
        if effort is None or effort.cpu or effort.wakes:
            self._main_ran_at = self._sampled_at
        writers = [subject for subject in subjects if subject.wrote_anything()]
        on_disk = any(
            blocker is not None and blocker.kind in ("file", "flush")
            for subject in subjects
            for blocker in subject.blockers.values()
        )
        if writers or on_disk or any(subject.transferred for subject in subjects):
            if self._wrote_at is not None:
                rest = self._sampled_at - self._wrote_at
                self._longest_rest_s = max(self._longest_rest_s, rest)
            self._wrote_at = self._sampled_at
        if any(subject.has_file_open_for_writing() for subject in writers):
            self._wrote_s = quiet_s

        weight = seconds / min(self._sampled_at - self._began, _AVERAGED_S)
        weight = 1.0 if weight >= 1 else -math.expm1(-weight)
        latest = [
            sum(subject.total.cpu for subject in subjects),
            sum(subject.total.read for subject in subjects),
            sum(subject.total.written for subject in subjects),
            max(subject.transferred for subject in subjects),
        ]
        self._rates = [a + weight * (b - a) for a, b in zip(self._rates, latest, strict=True)]

    def _describe(self, root: Subject, subjects: list[Subject]) -> Process:
        relatives = [
            each.describe(None if each.pid in self._strangers else each.counters.stat.parent)
            for each in subjects
            if each is not root and not each.program.monitor
        ]
        samples = sum(insides.total() for insides in self._hotspots.values())
        hottest = sorted(self._hotspots.items(), key=lambda item: -item[1].total())
        problems = {clip(note, MAX_TEXT) for each in subjects for note in each.unseen()}
        cpu, read, written, transferred = self._rates
        return Process(
            **msgspec.structs.asdict(root.describe(None)),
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
            unseen=tuple(sorted(problems)[:MAX_UNSEEN]),
        )
