"""Runs a script on the real probe and the real record reader, in virtual time.

Usage: virtual_ranks.py SCRIPT SIZE FOLDER. Minutes of a job take a fraction of a second, and come
out the same on any machine. Each rank runs twice: first to learn when it reaches each collective,
and then to wait there for the last of them. Every second's ``Data`` goes to ``FOLDER/RANK.json``.
"""

import os
import random
import runpy
import sys
import traceback
from collections import defaultdict
from pathlib import Path

import msgspec

import stallwatch
from stallwatch import _layout, _world
from stallwatch._data import loaders, steps
from stallwatch._groups import Group
from stallwatch._paths import path_of
from stallwatch._record import record
from stallwatch_agent.records.data import MeterTracker
from stallwatch_agent.records.reader import RecordReader

TICK_S = 0.25


class Shaped:
    """A batch by its shape."""

    __module__ = "numpy"
    shape = ()

    def __init__(self, *shape):
        self.shape = shape


class VirtualRank:
    def __init__(self, rank, size, folder, gaps):
        self.rank, self.size, self.gaps = rank, size, gaps
        self.now = self.left_at = 1.0
        self.ticks = 4
        self.own_gaps = defaultdict(list)
        self.reports = []
        self.groups = {}
        record.publish(folder)
        self.world = _world.joined("mpi4py", rank, size)
        self.reader = RecordReader(record.path)
        self.watch = MeterTracker(self.reader)
        stallwatch._watched = True
        loaders.monotonic_ns = steps.monotonic_ns = lambda: int(self.now * 1e9)

    def work(self, seconds):
        self.now += seconds
        while self.ticks * TICK_S < self.now:
            self.ticks += 1
            if self.gaps is not None:
                self.sample()

    def sample(self):
        self.reader.refresh()
        self.watch.update(self.ticks * TICK_S)
        if self.ticks % 4 == 0:
            self.reports.append(self.watch.report())

    def submit(self, op, needs, members, shape=None):
        key = str(members)
        if key not in self.groups:
            self.groups[key] = Group(self.world, key, key, "order", members)
        site = path_of(sys._getframe(2))
        self.groups[key].call(site, op, needs, signature=lambda: (shape, None)).submit()
        return key

    def allreduce(self, members=None, shape="100"):
        key = self.submit("allreduce", "all", members or list(range(self.size)), shape)
        gap, index = self.now - self.left_at, len(self.own_gaps[key])
        self.own_gaps[key].append(gap)
        longest = max(
            (each[key][index] for each in self.gaps or () if index < len(each.get(key, ()))),
            default=gap,
        )
        self.work(longest - gap + 0.001)
        record.words[_layout.SLOTS + _layout.SLOT_WAITED_NS] += int((longest - gap + 0.001) * 1e9)
        self.left_at = self.now

    def send(self):
        self.submit("send", "send", list(range(self.size)))

    def run(self, script):
        names = {
            name: getattr(self, name) for name in ("rank", "size", "work", "allreduce", "send")
        }
        names.update(track=stallwatch.track, step=stallwatch.step, Shaped=Shaped)
        runpy.run_path(script, {**names, "chance": random.Random(self.rank)})
        self.work(2)
        assert not record.facts.get("notes"), record.facts["notes"]
        return self.own_gaps if self.gaps is None else self.reports


def run_all(script, size, folder, gaps):
    for rank in range(size):
        if os.fork() == 0:
            try:
                result = VirtualRank(rank, size, folder, gaps).run(script)
                Path(folder, f"{rank}.json").write_bytes(msgspec.json.encode(result))
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        if os.wait()[1]:
            sys.exit(1)
    return [msgspec.json.decode(Path(folder, f"{r}.json").read_bytes()) for r in range(size)]


if __name__ == "__main__":
    job = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    run_all(*job, gaps=run_all(*job, gaps=None))
