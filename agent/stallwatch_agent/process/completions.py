"""Notices from outside that a quiet rank completes something: a file grows, or a child ends."""

import re

from stallwatch_agent.process import descriptors, procfs
from stallwatch_agent.process.events import EventCounter
from stallwatch_agent.process.sampled_process import SampledProcess

_LOG = re.compile(r"[._/-](logs?|out|err|stdout|stderr)(\.\w+)?$|/logs?/|tfevents|\.wandb$", re.I)
"""Heartbeats make these grow too."""
_SLEEPS = re.compile(r"sleep[\0 ][\d.]+\0$")
"""A back-off's command is another each time."""
_MOST_REMEMBERED = 4096


class Completions:
    def __init__(self) -> None:
        self.events = EventCounter()
        self._sizes: dict[str, int] = {}
        self._running: dict[int, int] = {}
        """For each child that the training thread waits for, a hash of its arguments."""
        self._commands: set[int] = set()

    def update(self, root: SampledProcess, family: list[SampledProcess], quiet_s: float) -> None:
        blocker = root.main_blocker
        awaited = blocker.pids if blocker and blocker.kind in ("child", "pipe_read") else ()
        for pid in self._running.keys() - set(awaited):
            # A loop that polls or retries runs the same command again.
            command = self._running.pop(pid)
            if command not in self._commands and procfs.stat(pid) is None:
                self._commands.add(command)
                self.events.add("child", quiet_s)
        for pid in awaited:
            arguments = procfs.read_mapped(pid, "cmdline")
            if arguments and not _SLEEPS.search(arguments):
                self._running[pid] = hash(arguments)
        children = (each for each in family if each.pid in awaited)
        writers = [each for each in (root, *children) if each.has_main_written()]
        if sum(map(self._has_grown_a_file, writers)):
            self.events.add("file", quiet_s)
        for table in (self._sizes, self._commands):
            if len(table) > _MOST_REMEMBERED:
                table.clear()

    def _has_grown_a_file(self, process: SampledProcess) -> bool:
        has_grown = False
        for fd, path in process.files_open_for_writing().items():
            size = 0 if _LOG.search(path) else descriptors.position(process.pid, fd)
            has_grown |= size > self._sizes.get(path, size)
            self._sizes[path] = max(size, self._sizes.get(path, 0))
        return has_grown
