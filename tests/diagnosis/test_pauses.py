"""A pause is judged by its place, by progress, and by the framework's own timeout."""

import pytest
from msgspec.structs import replace

from stallwatch_agent.wire.data import Data, Loader
from stallwatch_agent.wire.ledger import Site
from stallwatch_agent.wire.pause import Events, Pause, SlowPlace
from stallwatch_agent.wire.process import Frame, Hotspot, Member
from stallwatch_agent.wire.report import JobOptions
from stallwatch_server.diagnosis.engine import Evaluation
from stallwatch_server.diagnosis.facts.blocking import BlockingRanks
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.policy.orders import end_order
from stallwatch_server.diagnosis.policy.thresholds import Deadline
from tests.diagnosis.test_absence import (
    ASLEEP,
    COMPUTING,
    OPTIONS,
    explain,
    job_of,
    rank,
    thread,
    verdict,
)

PAGE, NOTICE, WORKS = ("blocked", "page"), ("blocked", "notice"), ("slow_phase", "notice")


def at(place, **known):
    return Pause(places=(place,), earlier=(SlowPlace(place="rollout", **known),))


@pytest.mark.parametrize(
    ("pause", "quiet_s", "expected"),
    [
        (at("rollout", early_idle_s=90), 179, None),
        (at("rollout", early_idle_s=90), 181, PAGE),
        (at("elsewhere", early_idle_s=90), 61, PAGE),
        (at("rollout", idle_s=(50, 0)), 99, None),
        (at("rollout", idle_s=(90, 50)), 179, None),
        (at("rollout", idle_s=(3600, 0)), 61, PAGE),
        (at("rollout", idle_s=(3600, 40)), 81, PAGE),
        (at("rollout", early_idle_s=3600), 61, PAGE),
        (at("rollout", idle_s=(3600, 300)), 599, None),
        (at("rollout", lasted_s=900), 61, PAGE),
    ],
)
def test_a_place_may_be_as_slow_again_unless_that_was_one_outage(pause, quiet_s, expected):
    assert verdict(rank(ASLEEP, pause=pause, quiet_s=quiet_s)) == expected


def test_ranks_learn_from_each_other_and_one_in_a_usual_pause_is_not_blamed():
    usual = rank(ASLEEP, pause=at("rollout", early_idle_s=90))
    assert verdict(usual, rank(ASLEEP, number=1, pause=Pause(places=("rollout",)))) is None
    finding = explain(usual, rank(ASLEEP, number=1))
    assert (finding.ranks, finding.severity) == ((1,), "notice")


def doing(kind, main=ASLEEP, last_s=99, seen=None, **more):
    events = Events(kind=kind, count=50, first_s=1, last_s=last_s, **more)
    return rank(main, pause=Pause(events=(events,)), seen=seen)


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        *((doing(kind), WORKS) for kind in ("line", "answer", "file", "child")),
        (doing("line", last_s=50), NOTICE),
        (doing("line", last_s=40), PAGE),
        (doing("repeat"), PAGE),
        (doing("retry", seen={"worked_s": 99, "cpu": 0.05}), PAGE),
        (doing("retry", seen={"worked_s": 99, "transferred": 1e7}), WORKS),
        (doing("answer", by_helper=True), PAGE),
        (doing("answer", thread("lock", "threading.py join", "my.py f"), by_helper=True), WORKS),
    ],
)
def test_what_completes_is_progress(report, expected):
    assert verdict(report) == expected


def test_a_person_who_types_in_a_debugger_never_pages():
    finding = explain(doing("line", thread("stdin", "pdb.py interaction", "my.py f")))
    assert "debugger" in finding.summary


HOT = {"hotspots": (Hotspot(frame=Frame(where="my.py:9", function="pick"), share=1.0),)}
LOADING = thread(None, "my.py pick", "torch/utils/data/dataloader.py __next__", working=True)


def loading(batches=30, seen=None, **fields):
    data = Data(loaders=(Loader(site=Site(where="my.py:1"), batches=batches),))
    return rank(LOADING, data=data, seen={**HOT, **(seen or {})}, **fields)


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        (loading(), ("input_stall", "page")),
        (loading(batches=0), WORKS),
        (loading(steps=3), WORKS),
        (loading(steps=8), ("input_stall", "page")),
        (loading(step_s=2.0), WORKS),
        (loading(seen={"read": 1e6}), WORKS),
        (loading(pause=at("rollout", lasted_s=80)), WORKS),
        (rank(COMPUTING, seen=HOT, pause=Pause(step_loop="my.py:8")), PAGE),
        (rank(COMPUTING, seen=HOT, pause=Pause()), WORKS),
    ],
)
def test_cpu_use_is_no_progress_where_every_step_was_quick(report, expected):
    assert verdict(report) == expected


def test_idle_workers_are_bystanders():
    idle = thread("lock", "multiprocessing/queues.py get", "multiprocessing/pool.py worker")
    pool = Member(pid=7, parent=100, command="python my.py", threads=(idle,))
    waiting = thread("lock", "concurrent/futures/_base.py result", "my.py run")
    finding = explain(rank(waiting, seen={"relatives": (pool,)}))
    assert [(line.what, line.where) for line in finding.evidence] == [
        ("waits for a future", "my.py:1")
    ]


def near_a_timeout(main, waited_s, survived_s=0.0):
    job = job_of(rank(main, quiet_s=waited_s))
    job.info = replace(job.info, options=JobOptions(on_stall="kill"))
    facts = Facts(job, 0.0, OPTIONS)
    vars(facts)["deadline"] = Deadline(600, waited_s, survived_s, "raise the timeout.")
    held = BlockingRanks(blocking=[job.ranks[0]], waiting=(1,), stalled_s=waited_s)
    finding, quiet = Evaluation(facts).first_of(lambda _: held)
    order = end_order(job, finding, "incident", OPTIONS, 60)
    return finding.severity, quiet and quiet.pages_in_s, order and order.action


def test_work_pages_before_the_frameworks_timeout_and_is_not_ended_for_that():
    assert near_a_timeout(COMPUTING, 400) == ("notice", 50, None)
    assert near_a_timeout(COMPUTING, 450) == ("page", None, None)
    assert near_a_timeout(COMPUTING, 500, survived_s=520) == ("notice", 70, None)
    assert near_a_timeout(ASLEEP, 450) == ("page", None, "kill")
    assert near_a_timeout(thread("stdin", "pdb.py interaction"), 590) == ("notice", None, None)
