"""From findings to incidents to messages, with the diagnosis and the clock in the test's hands."""

import dataclasses
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from stallwatch_agent.wire.report import Ending, JobOptions
from stallwatch_server.config.settings import ServerSettings
from stallwatch_server.diagnosis.kinds import kinds
from stallwatch_server.diagnosis.model import Diagnosis, Finding
from stallwatch_server.document.headlines import headline
from stallwatch_server.document.listings import Silence
from stallwatch_server.monitor.documents import brief_document
from stallwatch_server.monitor.job import WatchedJob
from stallwatch_server.monitor.monitor import Monitor
from stallwatch_server.store.base import Store
from tests.support.simulation import SimulatedJob

BLOCKED = Finding(
    kind="blocked",
    severity="page",
    certainty="likely",
    ranks=(2,),
    waiting=(0, 1, 3),
    summary="Rank 2 waits for a file.",
    advice="look at the mount.",
    stalled_s=70.0,
)


def finding(**changes):
    changes.setdefault("fault_in", kinds()[changes.get("kind", "blocked")].fault_in)
    return dataclasses.replace(BLOCKED, **changes)


DEADLOCK = finding(kind="uneven_batches", certainty="proven")
PREDICTION = finding(kind="uneven_batches", certainty="predicted", topic="loaders", stalled_s=None)
AUDIENCES = {"owner": {"audience": "owner"}, "operators": {"audience": "operators"}}


class Bench:
    """Nothing runs the outbox, so the messages stay in it to be looked at."""

    def __init__(self, routes=None, **settings):
        receivers = {
            name: {"type": "webhook", "url": "http://127.0.0.1:1", **route}
            for name, route in (routes or {"hook": {}}).items()
        }
        self.now = 1000.0
        self.job = SimulatedJob()
        self._diagnosis = None
        self.monitor = Monitor(
            ServerSettings(receivers=receivers, **settings), Store(), diagnose=self._diagnose
        )

    def _diagnose(self, *_):
        return self._diagnosis

    def see(
        self, *findings, job=None, after=1.0, moves=None, ending=None, state=None, rounds=2, **more
    ):
        """Reports, and then their diagnosis. A job with no stall moves on."""
        job = job or self.job
        self.now += after
        is_stalled = any(one.stalled_s for one in findings)
        if is_stalled if moves is None else not moves:
            job.block()
        else:
            job.recover()
        if job.id not in self.monitor.jobs:
            self.monitor.jobs[job.id] = WatchedJob(job.id, "shared", 0)
        watched = self.monitor.jobs[job.id]
        for report in [report for _ in range(rounds) for report in job.reports()]:
            report = msgspec.structs.replace(report, ending=ending)
            watched.take(report, 1, self.monitor.settings.limits, self.now)
        state = state or ("stalled" if is_stalled else "running")
        self._diagnosis = Diagnosis(state, findings, **more)
        self.monitor.scheduler.diagnose(watched, self.now)
        assert not watched.errors
        return watched

    def messages(self, receiver="hook"):
        return [entry.message for entry in self.monitor.outbox.queues[receiver].entries()]

    def events(self, receiver="hook"):
        return [message.event for message in self.messages(receiver)]

    def incidents(self):
        return brief_document(self.monitor.jobs[self.job.id]).incidents

    def silence(self, **scope):
        until = datetime.now(UTC) + timedelta(hours=1)
        self.monitor.silences.add(silence := Silence(id="s", created_by="", until=until, **scope))
        return silence


def test_one_stall_is_one_page_and_its_resolution():
    bench = Bench()
    for seconds in range(70, 90):
        bench.see(finding(stalled_s=seconds, summary=f"Stuck for {seconds} s."))
    bench.see()
    assert bench.events() == ["firing", "resolved"]
    [incident] = bench.incidents()
    assert incident.resolution == "recovered"
    assert incident.opened_at <= incident.paged_at <= incident.resolved_at


def test_a_better_diagnosis_updates_the_page_and_a_worse_one_does_not():
    bench = Bench()
    for one in (BLOCKED, DEADLOCK, BLOCKED):
        bench.see(one, after=30)
    assert bench.events() == ["firing", "updated"]
    assert [incident.kind for incident in bench.incidents()] == ["uneven_batches"]


def test_a_wavering_diagnosis_is_updated_ever_more_seldom():
    bench = Bench()
    for second in range(600):
        bench.see(finding(ranks=(second % 3,)))
    assert bench.events().count("firing") == 1
    assert 2 <= bench.events().count("updated") <= 8


def test_a_notice_is_sent_only_where_asked_for_and_can_become_a_page():
    bench = Bench({"hook": {}, "chat": {"severities": ["page", "notice"]}})
    bench.see(finding(severity="notice"))
    assert (bench.events(), bench.events("chat")) == ([], ["firing"])
    assert bench.incidents()[0].paged_at is None
    bench.see(BLOCKED)
    assert (bench.events(), bench.events("chat")) == (["firing"], ["firing", "firing"])
    assert len(bench.incidents()) == 1


def test_the_stall_that_was_predicted_is_the_same_incident():
    bench = Bench()
    bench.see(PREDICTION)
    bench.see(after=5)
    bench.see(DEADLOCK)
    bench.see(DEADLOCK, PREDICTION)
    assert bench.events() == ["firing", "updated"]
    assert [incident.certainty for incident in bench.incidents()] == ["proven"]


def test_a_straggler_that_comes_back_wastes_no_hour_twice():
    bench = Bench()
    straggler = finding(kind="straggler", topic="straggler", stalled_s=None, waiting=(0,))
    for hours in ([1, 2], [5], [6, 9]):
        for so_far in hours:
            bench.job.waited_s = {0: so_far * 3600.0}
            bench.see(straggler)
        bench.see()
        bench.see(after=60)
    bench.see(finding(stalled_s=900.0))
    assert [incident.wasted_rank_hours for incident in bench.incidents()] == [2, 3, 4, 1]


def test_two_incidents_at_once_waste_no_hour_twice():
    bench = Bench()
    slow, heavy = (
        finding(kind=kind, topic=kind, stalled_s=None, waiting=(0,))
        for kind in ("straggler", "imbalanced_shards")
    )
    for so_far, found in enumerate([[slow], [slow, heavy], [slow, heavy], [heavy], [heavy]], 1):
        bench.job.waited_s = {0: so_far * 3600.0}
        bench.see(*found)
    assert [incident.wasted_rank_hours for incident in bench.incidents()] == [3, 2]


def test_a_page_stays_open_until_the_job_is_seen_to_move():
    bench = Bench()
    bench.see(DEADLOCK)
    bench.see(moves=False)
    bench.see(moves=False, after=600, state="unknown", conclusive=False)
    bench.see(moves=False, after=600, state="paused")
    assert bench.events() == ["firing"]
    bench.see()
    assert bench.events() == ["firing", "resolved"]


def test_a_flapping_job_is_held_back_until_a_stall_lasts():
    bench = Bench()
    for _ in range(20):
        bench.see(BLOCKED, after=60)
        bench.see()
    assert bench.events() == ["firing", "resolved"] * 3
    assert len({incident.id for incident in bench.incidents()}) == 20
    bench.see(BLOCKED)
    assert bench.incidents()[-1].held == "flapping"
    bench.see(BLOCKED, after=301)
    assert bench.events().count("firing") == 4


def test_a_deadlock_pages_at_once_in_a_job_that_has_flapped():
    bench = Bench()
    for _ in range(5):
        bench.see(BLOCKED)
        bench.see()
    bench.see(DEADLOCK)
    assert bench.messages()[-1].incident.certainty == "proven"


def test_ending_a_job_does_not_replace_its_diagnosis():
    bench = Bench()
    bench.see(DEADLOCK)
    killed = finding(kind="rank_failed", certainty="proven", stalled_s=None)
    bench.see(killed, ending=Ending(by_stallwatch=True), state="failed", moves=False)
    [incident] = bench.incidents()
    assert (incident.kind, incident.resolved_at) == ("uneven_batches", None)


def test_cancelling_and_restarting_resolve():
    bench = Bench()
    bench.see(DEADLOCK)
    bench.job.info = msgspec.structs.replace(bench.job.info, restarts=1)
    bench.see(DEADLOCK)
    bench.see(ending=Ending(cancelled_s=0), moves=False)
    assert [one.resolution for one in bench.incidents()] == ["restarted", "cancelled"]


@pytest.mark.parametrize(
    ("options", "found", "action"),
    [
        ({}, DEADLOCK, None),
        ({"on_stall": "kill"}, DEADLOCK, "kill"),
        ({"on_stall": "kill"}, PREDICTION, None),
        ({"on_stall": "kill"}, finding(severity="notice"), None),
        ({"on_stall": "kill"}, finding(kind="gil_contention", stalled_s=None), None),
        ({"on_stall": "restart", "end_after": 600}, DEADLOCK, None),
        ({"on_exit_hang": "finish"}, DEADLOCK, None),
        ({"on_exit_hang": "finish"}, finding(kind="exit_hang"), "finish"),
    ],
)
def test_only_a_job_that_opted_in_and_stands_still_is_ended(options, found, action):
    bench = Bench()
    job = SimulatedJob(options=JobOptions(**options))
    order = bench.see(found, job=job).order
    assert (order and order.action) == action
    assert bench.see(job=job).order is None


@pytest.mark.parametrize(
    ("found", "audiences"),
    [
        (DEADLOCK, ["owner"]),
        (finding(kind="node_lost"), ["operators"]),
        (finding(kind="transport_stall", ranks=()), ["operators"]),
        (finding(kind="straggler"), ["owner", "operators"]),
        (finding(kind="uneven_batches", stalled_s=3 * 3600), ["owner", "operators"]),
    ],
)
def test_the_right_person_is_woken(found, audiences):
    bench = Bench(AUDIENCES, operator_rank_hours=10)
    bench.see(found)
    assert [name for name in AUDIENCES if bench.events(name)] == audiences


def test_where_the_right_person_has_no_receiver_another_is_woken():
    bench = Bench({"owner": {"audience": "owner"}})
    bench.see(finding(kind="node_lost"))
    assert bench.events("owner") == ["firing"]


@pytest.mark.parametrize(
    ("key", "matching", "other"),
    [
        ("jobs", "llm-*", "vision-*"),
        ("users", "alice", "bob"),
        ("partitions", "gpu", "cpu"),
        ("accounts", "physics", "chem*"),
        ("kinds", "blocked", "straggler"),
        ("severities", "page", "notice"),
    ],
)
def test_routes(key, matching, other):
    bench = Bench({"yes": {key: matching}, "no": {key: other}})
    bench.see(BLOCKED, job=SimulatedJob(name="llm-7b", partition="gpu", account="physics"))
    assert (bench.events("yes"), bench.events("no")) == (["firing"], [])


def test_jobs_that_stall_on_one_host_make_one_operators_page():
    bench = Bench(AUDIENCES)
    jobs = [SimulatedJob() for _ in range(3)]
    for job in jobs * 2:
        bench.see(BLOCKED, job=job)
    bench.see(BLOCKED, job=SimulatedJob(hosts=["node-c", "node-d"]))
    assert bench.events("owner") == ["firing"] * 4
    assert bench.events("operators") == ["firing", "updated"]
    update = bench.messages("operators")[-1]
    assert {update.job.id, *update.incident.related_jobs} == {job.id for job in jobs}
    assert not any(message.incident.related_jobs for message in bench.messages("owner"))

    for index, job in enumerate(jobs):
        bench.see(job=job)
        for still_stuck in jobs[index + 1 :]:
            bench.see(BLOCKED, job=still_stuck)
    assert bench.events("operators").count("firing") == 1
    assert bench.events("operators")[-1] == "resolved"


@pytest.mark.parametrize("scope", [{}, {"host": "node-b"}, {"kind": "blocked"}, {"user": "alice"}])
def test_a_stall_that_outlasts_its_silence_pages_then(scope):
    bench = Bench()
    silence = bench.silence(**scope)
    bench.see(BLOCKED)
    assert (bench.events(), bench.incidents()[0].held) == ([], "silenced")
    silence.until = datetime.now(UTC)
    bench.see(BLOCKED)
    assert (bench.events(), bench.incidents()[0].held) == (["firing"], None)


@pytest.mark.parametrize("scope", [{"host": "node-a"}, {"job": "other"}, {"user": "bob"}])
def test_a_silence_covers_only_what_it_names(scope):
    bench = Bench()
    bench.silence(**scope)
    bench.see(BLOCKED)
    assert bench.events() == ["firing"]


def test_a_user_cannot_silence_the_operators():
    bench = Bench(AUDIENCES)
    bench.silence(user="alice")
    bench.see(finding(kind="straggler"))
    assert (bench.events("owner"), bench.events("operators")) == ([], ["firing"])


def test_shadow_mode_records_and_sends_nothing():
    bench = Bench(shadow=True)
    bench.see(BLOCKED)
    assert bench.events() == []
    assert [(one.receiver, one.state) for one in bench.incidents()[0].deliveries] == [
        ("hook", "shadow")
    ]


def test_after_the_server_was_deaf_it_waits_for_the_nodes():
    bench = Bench()
    watched = bench.see()
    bench.now += 300
    watched.deaf_at = bench.now
    bench._diagnosis = Diagnosis("stalled", (finding(kind="node_lost"),))
    bench.monitor.scheduler.diagnose(watched, bench.now + 1)
    assert bench.events() == []
    bench.monitor.scheduler.diagnose(watched, bench.now + 10)
    assert bench.events() == ["firing"]


def test_a_stall_that_began_unheard_is_judged_by_two_reports():
    bench = Bench()
    bench.see(BLOCKED, rounds=1)
    bench.see(DEADLOCK, rounds=1)
    assert [message.incident.kind for message in bench.messages()] == ["uneven_batches"]


def test_a_job_that_never_reports_again_is_resolved_as_lost():
    bench = Bench()
    bench.see(BLOCKED)
    bench.monitor.table.release_silent(bench.now + 3500)
    assert bench.events() == ["firing"]
    bench.monitor.table.release_silent(bench.now + 3700)
    assert bench.messages()[-1].incident.resolution == "lost"


def test_a_fault_in_diagnosis_is_counted_and_shown():
    bench = Bench()
    watched = bench.see()
    bench._diagnosis = None
    bench.monitor.scheduler.diagnose(watched, bench.now)
    assert bench.monitor.scheduler.diagnosis_errors == 1
    assert "failed to diagnose" in brief_document(watched).job.not_watched[0]


def test_a_proven_stall_is_kept_apart_from_its_likely_cause():
    bench = Bench()

    def headline_after(cause_certainty):
        watched = bench.see(dataclasses.replace(DEADLOCK, cause_certainty=cause_certainty))
        document = brief_document(watched)
        return headline(document.job, *document.incidents)

    assert "(proven stall, likely cause, " in headline_after("likely")
    assert "(proven, " in headline_after("shown")
