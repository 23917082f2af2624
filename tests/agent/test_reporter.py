"""When a node reports, on a made-up clock."""

import pytest

from stallwatch import _layout as layout
from stallwatch._record import Record
from stallwatch_agent.options import SidecarOptions
from stallwatch_agent.sidecar.discovery import Discovery
from stallwatch_agent.sidecar.reporter import Reporter
from stallwatch_agent.sidecar.settings import Settings
from stallwatch_agent.wire.process import Process
from stallwatch_agent.wire.report import JobInfo

TICKS_PER_S = 20


class Rank:
    """With a discovery of its own, since one holds a single record of a process."""

    def __init__(self, folder):
        folder.mkdir()
        self.record = Record()
        self.record.facts.update(framework="mpi4py", stage="running")
        self.record.reserve(layout.SLOTS, (layout.CELLS - layout.SLOTS) * layout.WORD)
        self.record.publish(str(folder))
        self.discovery = Discovery(str(folder))

    def communicate(self):
        self.record.words[layout.SLOTS + layout.SLOT_WAITED_NS] += 1

    def wait(self):
        self.record.words[layout.SLOTS] = layout.CELLS

    def watched_at(self, now):
        self.discovery.update(now)
        [watched] = self.discovery.ranks(now)
        return watched


class Node:
    """With two ranks, which last communicated at time 0."""

    def __init__(self, folder):
        self.ranks = [Rank(folder / name) for name in "ab"]
        settings = Settings("job", JobInfo(name="train", user="alice"), SidecarOptions(), "host")
        self._reporter = Reporter(settings, self.ranks[0].discovery, "node")
        self._tick = 0

    def reports_until(self, end_s):
        """The moment of each, and whether it vouches for both ledgers."""
        reports = []
        while (now := self._tick / TICKS_PER_S) < end_s:
            self._tick += 1
            ranks = [rank.watched_at(now) for rank in self.ranks]
            if self._reporter.is_due(ranks, now):
                report = self._reporter.make(ranks, now, asked_s=60)
                reports.append((now, all(rank.steady for rank in report.ranks)))
        return reports


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path)
    assert node.reports_until(0.1) == [(0, False)]
    yield node
    for rank in node.ranks:
        rank.discovery.drop(*rank.discovery.processes)


def test_a_hang_takes_one_report(node):
    assert node.reports_until(10) == [(pytest.approx(1.15, abs=0.06), True)]


def test_so_does_one_whose_ranks_are_seen_to_stop_a_calm_tick_apart(node):
    node.reports_until(0.5)
    node.ranks[1].communicate()
    assert node.reports_until(10) == [(pytest.approx(1.65, abs=0.06), True)]


@pytest.mark.parametrize(("waits", "reports"), [(False, [(2, True)]), (True, [])])
def test_first_stacks_are_news_only_of_a_rank_that_waits_for_nobody(node, waits, reports):
    if waits:
        node.ranks[0].wait()
    node.reports_until(2)
    node.ranks[0].watched_at(2).process = Process(pid=1)
    assert node.reports_until(10) == reports


def test_a_short_pause_takes_none(node):
    reports = node.reports_until(1)
    for tenth in range(11, 30):
        for rank in node.ranks:
            rank.communicate()
        reports += node.reports_until(tenth / 10)
    assert reports == []


def test_the_end_of_a_long_pause_is_told_at_once(node):
    node.reports_until(2)
    for rank in node.ranks:
        rank.communicate()
    assert node.reports_until(2.5) == [(2, False)]


def test_news_during_a_pause_is_not_held_back_and_the_wait_is_confirmed_later(node):
    node.reports_until(0.8)
    node.ranks[0].record.state(notes=["something is not watched"])
    (news_at, _), confirmation = node.reports_until(10)
    assert (news_at, confirmation) == (0.8, (pytest.approx(1.25, abs=0.06), True))
