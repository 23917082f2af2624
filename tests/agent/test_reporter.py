"""When a node reports, on a made-up clock."""

import pytest

from stallwatch import _layout as layout
from stallwatch._record import Record
from stallwatch_agent.sidecar.census import Census
from stallwatch_agent.sidecar.reporter import Reporter
from stallwatch_agent.sidecar.settings import Settings
from stallwatch_agent.wire.report import JobInfo

TICKS_PER_S = 20


class Node:
    """With one rank, which last communicated at time 0."""

    def __init__(self, folder):
        self.record = Record()
        self.record.facts.update(framework="mpi4py", stage="running")
        self.record.reserve(layout.SLOTS, (layout.CELLS - layout.SLOTS) * layout.WORD)
        self.record.publish(str(folder))
        self.census = Census(str(folder))
        settings = Settings("job", JobInfo(name="train", user="alice"), "", "host")
        self._reporter = Reporter(settings, self.census, "node")
        self._tick = 0

    def communicate(self):
        self.record.words[layout.SLOTS + layout.SLOT_WAITED_NS] += 1

    def reports_until(self, end_s):
        """The moment of each, and whether it vouches for the rank's ledger."""
        reports = []
        while (now := self._tick / TICKS_PER_S) < end_s:
            self._tick += 1
            self.census.update(now)
            ranks = self.census.ranks(now)
            if self._reporter.is_due(ranks, now, has_failed=False):
                [rank] = self._reporter.make(ranks, now, asked_s=60).ranks
                reports.append((now, rank.steady))
        return reports


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path)
    assert node.reports_until(0.1) == [(0, False)]
    yield node
    node.census.drop(*node.census.processes)


def test_a_hang_takes_one_report(node):
    assert node.reports_until(10) == [(pytest.approx(1.15, abs=0.06), True)]


def test_a_short_pause_takes_none(node):
    reports = node.reports_until(1)
    for tenth in range(11, 30):
        node.communicate()
        reports += node.reports_until(tenth / 10)
    assert reports == []


def test_the_end_of_a_long_pause_is_told_at_once(node):
    node.reports_until(2)
    node.communicate()
    assert node.reports_until(2.5) == [(2, False)]


def test_news_during_a_pause_is_not_held_back_and_the_wait_is_confirmed_later(node):
    node.reports_until(0.8)
    node.record.state(notes=["something is not watched"])
    (news_at, _), confirmation = node.reports_until(10)
    assert (news_at, confirmation) == (0.8, (pytest.approx(1.25, abs=0.06), True))
