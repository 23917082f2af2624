"""A job's evidence and its pages outlive the server, and the death of a whole job is told."""

import time

import msgspec
import pytest

from stallwatch_agent.wire.report import Ending, JobOptions
from stallwatch_server.document.model import Incident
from stallwatch_server.incidents.record import gist
from tests.support.receivers import Inbox
from tests.support.server import Server
from tests.support.simulation import SimulatedJob
from tests.support.tools import wait_for


def document(server, job):
    return server.get(f"/api/v1/jobs/{job.id}")


@pytest.mark.parametrize("has_ended", [False, True], ids=["paged", "ended"])
def test_the_whole_document_survives_a_kill(tmp_path, database, inbox, has_ended):
    job = SimulatedJob()
    with Server(tmp_path, f'database = "{database}"\nwebhook = "{inbox.url}"') as server:
        with job.reporting(server):
            job.deadlock()
            inbox.await_event(job.id, "firing")
        if has_ended:
            job.finish()
            job.send(server)
        before = document(server, job)
        assert (len(before["ranks"]), len(before["stacks"])) == (4, 1)
        assert before["histories"]
        for _ in range(2):
            server.restart()
            after = document(server, job)
            for part in ("ranks", "stacks", "histories"):
                assert after[part] == before[part], part
            server.await_storage()


def test_a_large_job_is_stored_with_all_its_ranks(tmp_path):
    job = SimulatedJob(hosts=[f"node-{number}" for number in range(5)], per_host=1000)
    with Server(tmp_path, "linger = 0.1") as server:
        job.finish()
        job.send(server)
        wait_for(lambda: not server.metric("jobs"), "the job to leave memory")
        server.await_storage()
        server.restart()
        assert len(document(server, job)["ranks"]) == 5000


def test_the_attempt_and_the_incident_are_the_same_after_a_restart(tmp_path, inbox):
    job = SimulatedJob()
    with Server(tmp_path / "first", f'webhook = "{inbox.url}"') as server:
        for _ in range(2):
            job.send(server)
            server.await_diagnoses(2)
            job.launch_again()
        with job.reporting(server):
            job.deadlock()
            page = inbox.await_event(job.id, "firing").json["incident"]
            server.await_storage()
            server.restart()
            wait_for(lambda: document(server, job)["job"]["state"] == "stalled", "its reports")
            assert document(server, job)["job"]["attempt"] == page["attempt"] == 2
            assert [each["id"] for each in server.incidents(job.id)] == [page["id"]]
    with Server(tmp_path / "without a past") as server, job.reporting(server):
        found = wait_for(lambda: server.incidents(job.id), "the incident")
        assert [each["id"] for each in found] == [page["id"]]


def test_other_blamed_ranks_are_news():
    def blaming(*ranks):
        return Incident.model_construct(
            kind="blocked", certainty="likely", ranks=ranks, evidence=[]
        )

    assert len({gist(blaming(a, b)) for a in range(40) for b in range(a)}) == 40 * 39 // 2


def silent_job(server, **info):
    job = SimulatedJob(hosts=[info.pop("host", "node-a")], **info)
    job.interval_s = 0.2
    job.send(server)
    return job


def test_a_job_whose_only_node_dies_pages_and_is_never_ended(tmp_path, inbox):
    other = SimulatedJob()
    with Server(tmp_path, f'webhook = "{inbox.url}"') as server, other.reporting(server):
        job = silent_job(server, options=JobOptions(stall_after=2, on_stall="kill", act_after=1))
        page = inbox.await_event(job.id, "firing").json["incident"]
        assert (page["kind"], page["certainty"]) == ("node_lost", "likely")
        assert (page["ranks"], page["hosts"]) == ([0, 1], ["node-a"])
        assert "lost contact" in page["summary"]
        assert "end" not in job.send(server).json()
        with job.reporting(server):
            assert inbox.await_event(job.id, "resolved").json["incident"]["id"] == page["id"]
    assert not inbox.about(other.id)


def test_with_nobody_else_heard_it_takes_five_times_as_long(tmp_path, inbox):
    with Server(tmp_path, f'webhook = "{inbox.url}"\nstall_after = 1.5') as server:
        began = time.monotonic()
        job = silent_job(server)
        assert inbox.await_event(job.id, "firing").at - began >= 7.5


@pytest.mark.parametrize("last_word", ["suspended", "cancelled"])
def test_a_silence_that_was_announced_pages_nobody(tmp_path, inbox, last_word):
    with Server(tmp_path, f'webhook = "{inbox.url}"\nstall_after = 0.5') as server:
        job = silent_job(server)
        words = {
            "suspended": {"may_fall_silent": True},
            "cancelled": {"ending": Ending(cancelled_s=0)},
        }
        report = msgspec.structs.replace(job.reports()[0], **words[last_word])
        server.request(
            "POST", f"/api/v1/jobs/{job.id}/reports", content=msgspec.json.encode(report)
        )
        later = silent_job(server)
        inbox.await_event(later.id, "firing")
        assert not server.incidents(job.id)


def test_many_jobs_lost_at_once_are_one_page_for_each_person(tmp_path, inbox):
    with Inbox() as owners:
        config = f"""
            stall_after = 2
            receivers.everyone = {{type = "webhook", url = "{inbox.url}", jobs = "big"}}
            receivers.owners = {{type = "webhook", url = "{owners.url}", audience = "owner"}}
        """
        with Server(tmp_path, config) as server:
            big = [silent_job(server, name="big", host=f"node-{n}") for n in range(5)]
            small = [silent_job(server, user=user) for user in ("bob", "bob", "carol")]
            wait_for(lambda: all(server.incidents(job.id) for job in big + small), "all incidents")
            server.await_diagnoses(30)
            server.await_storage()
    (page,) = [post.json for post in inbox.taken]
    assert {page["job"]["id"], *page["incident"]["related_jobs"]} == {job.id for job in big}
    told = {
        post.json["job"]["user"]: post.json["incident"]["related_jobs"] for post in owners.taken
    }
    assert (len(owners.taken), len(told["bob"]), told["carol"]) == (2, 1, [])


def test_two_users_exceptions_on_one_node_are_no_fault_of_the_node(tmp_path, inbox):
    jobs = [SimulatedJob(user=user) for user in ("alice", "bob")]
    with Inbox() as operators:
        config = f"""
            receivers.owners = {{type = "webhook", url = "{inbox.url}", audience = "owner"}}
            receivers.duty = {{type = "webhook", url = "{operators.url}", audience = "operators"}}
        """
        with (
            Server(tmp_path, config) as server,
            jobs[0].reporting(server),
            jobs[1].reporting(server),
        ):
            for job in jobs:
                job.crash()
                assert inbox.await_event(job.id, "firing").json["incident"]["kind"] == "rank_failed"
            server.await_diagnoses()
            server.await_storage()
            (host,) = server.get("/api/v1/nodes")["nodes"]
    assert not operators.attempts
    assert (host["incidents"], host["suspect"]) == (2, 0)
