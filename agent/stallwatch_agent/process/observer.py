"""Studies quiet ranks in the background, so that no read can hold up the caller."""

import logging
import threading
import time

from stallwatch_agent.process.python_stacks import py_spy
from stallwatch_agent.process.study import Study
from stallwatch_agent.wire.base import MAX_TEXT, clip
from stallwatch_agent.wire.process import Process

_log = logging.getLogger(__name__)


class _Watch:
    """One thread per rank: a read that hangs on one delays no other."""

    def __init__(self, pid: int, quiet_s: float, thrift: float) -> None:
        self._thrift = thrift
        self.pid = pid
        self.quiet_s = quiet_s
        self.latest: Process | None = None
        self.study: Study | None = None
        self.stop = threading.Event()
        self.thread = threading.Thread(target=self._run, name=f"observe-{pid}", daemon=True)

    def _run(self) -> None:
        while not self.stop.is_set():
            try:
                self._observe()
                return
            except Exception as error:
                _log.debug("observing pid %d failed", self.pid, exc_info=True)
                problem = clip(f"observing it failed: {error!r}", MAX_TEXT)
                self.study, self.latest = None, Process(pid=self.pid, unseen=(problem,))
                self.stop.wait(5.0)

    def _observe(self) -> None:
        study = self.study = Study(self.pid, self._thrift)
        while study.wait(self.stop.wait):
            self.latest = study.sample(self.quiet_s)
            if self.latest is None:
                return


class Observer:
    def __init__(self, hurried: bool = False) -> None:
        """A ``hurried`` one spends more CPU, to see all it can in a few seconds."""
        self._thrift = 1.0 if hurried else 20.0
        py_spy()  # Finding it is not safe from several threads at once.
        self._watches: dict[int, _Watch] = {}

    def watch(self, pid: int, quiet_s: float) -> None:
        """Begin or go on observing. Call it on every tick, since it is the observer's clock."""
        if (watch := self._watches.get(pid)) is not None:
            watch.quiet_s = quiet_s
            return
        watch = _Watch(pid, quiet_s, self._thrift)
        try:
            watch.thread.start()
        except RuntimeError:
            # A job that leaks threads can use up the user's; the next tick tries again.
            return
        self._watches[pid] = watch

    def forget(self, pid: int) -> None:
        if (watch := self._watches.pop(pid, None)) is not None:
            watch.stop.set()

    def latest(self, pid: int) -> Process | None:
        watch = self._watches.get(pid)
        return None if watch is None else watch.latest

    def writing(self, pid: int) -> bool:
        """Whether the process or its children may still be writing; True when unknown."""
        watch = self._watches.get(pid)
        study = None if watch is None else watch.study
        return study is None or study.may_be_writing()

    def close(self) -> None:
        watches = list(self._watches.values())
        for watch in watches:
            self.forget(watch.pid)
        # Long enough for a py-spy that is under way, so that none outlives the caller.
        deadline = time.monotonic() + 0.5
        for watch in watches:
            watch.thread.join(max(0.0, deadline - time.monotonic()))
