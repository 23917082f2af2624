"""The server says why it does not page, and logs its decisions and errors."""

import re
import stat

from stallwatch_agent.wire.report import JobOptions
from tests.support import jobs
from tests.support.server import Server, command
from tests.support.simulation import SimulatedJob
from tests.support.tools import wait_for

TOKEN = "admin-token-0123456789"
LINE = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} [A-Z]+ server\[\d+\] (.*)")
BROKEN_RULE = """
from stallwatch_server.diagnosis.facts.peers import Peers
from stallwatch_server.diagnosis.kinds import kinds

kinds()["straggler"].explains(Peers)(lambda *_: {}["no such key"])
"""


def entries(path):
    return LINE.findall(path.read_text())


def test_a_quiet_job_says_what_it_waits_for_and_the_time_runs_down(tmp_path):
    job = SimulatedJob()
    job.interval_s = 600
    with Server(tmp_path, 'stall_after = "1h"\nlog_file = "decisions.log"') as server:

        def quiet():
            return server.get(f"/api/v1/jobs/{job.id}", ranks=False)["quiet"]

        job.send(server)
        server.await_diagnoses(1)
        assert quiet() is None
        job.block()
        wait_for(lambda: job.send(server) and server.incidents(job.id), "a notice")
        first = quiet()
        assert "rank 2" in first["waits_for"]
        assert 0 < first["pages_in_seconds"] <= 3600 - 300
        assert all(each["rule"] and each["reason"] for each in first["abstentions"])
        wait_for(lambda: quiet()["pages_in_seconds"] < first["pages_in_seconds"], "time to pass")
        assert (
            "It pages in about" in command(tmp_path, "why", job.id, "--server", server.url).stdout
        )
        server.await_diagnoses(3)
        said = [line for line in entries(tmp_path / "decisions.log") if first["waits_for"] in line]
        assert len(said) == 1
        job.recover()
        wait_for(lambda: job.send(server) and quiet() is None, "the job to move")


def test_decisions_go_to_the_file_and_no_secret_does(tmp_path, inbox):
    inbox.answer = lambda post: (200 if inbox.attempts[1:] else 500, {}, "")
    job, log = SimulatedJob(options=JobOptions(on_stall="kill")), tmp_path / "decisions.log"
    config = f"""
        webhook = "{inbox.url}"
        tokens = [{{user = "alice", token = "{TOKEN}"}}]
    """
    with Server(tmp_path, config, token=TOKEN, STALLWATCH_LOG_FILE=str(log)) as server:
        with job.reporting(server):
            wait_for(lambda: f"{job.id} is running, in attempt 0" in entries(log), "its state")
            job.deadlock()
            page = inbox.await_event(job.id, "firing").json["incident"]["id"]
            server.await_storage()
            server.await_diagnoses()
        for _ in range(20):
            server.request("GET", "/api/v1/jobs", f"{TOKEN}-wrong")
            server.request("GET", "/api/v1/jobs?limit=0")
    for once in (
        f"{job.id} is stalled, in attempt 0",
        f"{job.id} is deadlocked: mismatched collectives",
        f"{job.id}: {page}-page is queued for webhook",
        f"{page}-page to webhook will be retried: it answered 500",
        f"{job.id}: {page}-page was delivered to webhook",
        f"{job.id} is ordered to end (kill), for {page}",
        "refused GET /api/v1/jobs from 127.0.0.1 with 401",
        "refused GET /api/v1/jobs from 127.0.0.1 with 422",
    ):
        assert sum(line.startswith(once) for line in entries(log)) == 1, once
    assert stat.S_IMODE(log.stat().st_mode) == 0o600
    assert not any(secret in log.read_text() for secret in (TOKEN, "secret-path"))
    assert "is deadlocked" in server.log()
    assert "refused" not in server.log(), "the terminal gets no more than without the file"


def test_a_rule_that_raises_is_logged_once_and_costs_no_page(tmp_path, inbox):
    (tmp_path / "sitecustomize.py").write_text(BROKEN_RULE)
    job, config = SimulatedJob(), f'webhook = "{inbox.url}"\nlog_file = "decisions.log"'
    with Server(tmp_path, config, PYTHONPATH=str(tmp_path)) as server, job.reporting(server):
        job.deadlock()
        inbox.await_event(job.id, "firing")
        wait_for(lambda: server.metric("diagnosis_errors_total") > 2, "more errors")
        assert server.get("/healthz")["problems"] == ["diagnosis is failing"]
        assert server.get(f"/api/v1/jobs/{job.id}")["job"]["not_watched"] == [
            "the server failed to diagnose this job (KeyError in the rule straggler)"
        ]
    for log in (server.log(), (tmp_path / "decisions.log").read_text()):
        assert (log.count("Traceback"), log.count("KeyError: 'no such key'")) == (1, 1)


def test_a_log_file_that_cannot_be_written_costs_no_page(tmp_path, inbox):
    job, config = SimulatedJob(), f'webhook = "{inbox.url}"\nlog_file = "no folder/log"'
    with Server(tmp_path, config) as server, job.reporting(server):
        job.deadlock()
        inbox.await_event(job.id, "firing")
        assert "Traceback" not in server.log()


def test_an_embedded_server_logs_too(tmp_path):
    log = tmp_path / "decisions.log"
    variables = {"STALLWATCH_LOG_FILE": log}
    with jobs.start(
        tmp_path, "uneven.py", ranks=2, args=["barrier", "-1"], variables=variables
    ) as job:
        page = job.page()["id"]
        delivered = f"{page}-page was delivered to webhook"
        job.wait_for(lambda: any(delivered in line for line in entries(log)), "the entry")
    assert any(" is deadlocked: " in line for line in entries(log))
