"""What a server does with reports that are malformed, too large or too many."""

import gzip
import json
import socket

import msgspec
import psutil
import pytest

from tests.support.server import Server
from tests.support.simulation import SimulatedJob
from tests.support.tools import wait_for

LIMITS = """
[limits]
report_bytes = 500_000
job_bytes = 600_000
nodes_per_job = 4
metric_ranks_per_job = 8
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), LIMITS) as server:
        yield server
        assert "Traceback" not in server.log()


def plain(job):
    return json.loads(msgspec.json.encode(job.reports()[0]))


def post(server, job_id, body, **headers):
    content = json.dumps(body).encode() if isinstance(body, dict) else body
    return server.request(
        "POST", f"/api/v1/jobs/{job_id}/reports", headers=headers, content=content
    )


def with_rank(report, **fields):
    return report | {"ranks": [report["ranks"][0] | fields]}


def test_a_report_makes_a_job(server):
    job = SimulatedJob(scheduler_id="4711")
    assert job.send(server).json()["interval_s"] > 0
    path = f"/api/v1/jobs/{job.id}"
    wait_for(lambda: server.get(path)["job"]["watched"] == 4, "both nodes")
    document = server.get(path)
    assert document["schema_version"] == 1
    expected = {"state": "running", "world_size": 4, "user": "alice", "scheduler_id": "4711"}
    assert expected.items() <= document["job"].items()
    assert [row["host"] for row in document["ranks"]] == ["node-a", "node-a", "node-b", "node-b"]
    assert "ranks" not in server.get(path, ranks="false")


MALFORMED = {
    "empty": (lambda r: b"", 400, "not JSON"),
    "cut": (lambda r: json.dumps(r).encode()[:50], 400, "not JSON"),
    "bad bytes": (lambda r: json.dumps(r).encode().replace(b"train", b"\xff"), 400, "not JSON"),
    "a list": (lambda r: b"[]", 422, "object"),
    "no job": (lambda r: {k: v for k, v in r.items() if k != "job"}, 422, "`job`"),
    "negative rank": (lambda r: with_rank(r, rank=-1), 422, "ranks[0].rank"),
    "huge count": (lambda r: with_rank(r, steps=10**30), 422, "steps"),
    "long name": (lambda r: r | {"host": "h" * 257}, 422, "host"),
    "dangling ledger": (lambda r: with_rank(r, ledger=3), 422, "ledger"),
    "bad ledger": (lambda r: r | {"ledgers": [{"calls": 5}]}, 422, "ledger"),
    "deep": (lambda r: b'{"more":' + b"[" * 200_000 + b"]" * 200_000 + b"}", 422, "nested"),
    "newer": (lambda r: {"version": 99, "job": "reshaped"}, 422, "upgrade the server"),
    "older": (lambda r: r | {"version": 0}, 422, "upgrade stallwatch on the job's nodes"),
    "long": (lambda r: r | {"more": "x" * 500_000}, 413, "limits.report_bytes"),
    "long, in chunks": (lambda r: iter([b" " * 100_000] * 6), 413, "limits.report_bytes"),
    "vast world": (lambda r: with_rank(r, world_size=2**20), 422, "limits.ranks_per_job"),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_a_bad_report_names_its_fault_and_changes_nothing(server, case):
    spoil, status, cause = MALFORMED[case]
    job = SimulatedJob()
    answer = post(server, job.id, spoil(plain(job)))
    assert answer.status_code == status
    assert cause in answer.json()["detail"]
    assert server.request("GET", f"/api/v1/jobs/{job.id}").status_code == 404


def test_compressed_reports(server):
    job = SimulatedJob()
    packed = gzip.compress(json.dumps(plain(job)).encode())
    cases = [(packed, 200), (packed[:-12], 400), (b"{}", 400), (gzip.compress(bytes(10**8)), 413)]
    for body, status in cases:
        assert post(server, job.id, body, **{"Content-Encoding": "gzip"}).status_code == status
    assert post(server, job.id, packed, **{"Content-Encoding": "br"}).status_code == 415


def test_a_declared_length_is_refused_before_the_body_comes(server):
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 60) as peer:
        peer.sendall(b"POST /api/v1/jobs/a/reports HTTP/1.1\r\nContent-Length: 9000000000\r\n\r\n")
        assert peer.recv(100).startswith(b"HTTP/1.1 413")


def test_fields_of_a_newer_agent_are_ignored(server):
    job = SimulatedJob()
    assert post(server, job.id, with_rank(plain(job), novel=[1]) | {"novel": {}}).status_code == 200


def test_a_late_report_does_not_turn_the_job_back(server):
    job = SimulatedJob(hosts=["only"])
    early, late = plain(job), plain(job)
    for report in (late, early, early):
        assert post(server, job.id, report).status_code == 200
    steps = wait_for(lambda: server.get(f"/api/v1/jobs/{job.id}")["job"]["steps"], "a diagnosis")
    assert steps == late["ranks"][0]["steps"]
    assert server.metric("reports_total", result="overtaken") >= 2


def test_limits_on_one_job(server):
    job = SimulatedJob(hosts=list("abcde"))
    assert "limits.nodes_per_job" in job.send(server).json()["detail"]

    job = SimulatedJob()
    large = plain(job) | {"more": "x" * 400_000}
    assert post(server, job.id, large).status_code == 200
    assert "limits.job_bytes" in post(server, job.id, large | {"node": "other"}).json()["detail"]


def test_a_flood_is_refused_and_spares_other_jobs(tmp_path):
    with Server(tmp_path, "[limits]\nreports_per_node_second = 1\njobs = 2") as server:
        flood, calm, third = (SimulatedJob(hosts=["only"]) for _ in range(3))
        refusal = wait_for(lambda: (one := flood.send(server)).is_error and one, "a refusal")
        assert refusal.status_code == 429
        assert int(refusal.headers["Retry-After"]) > 0
        assert calm.send(server).status_code == 200

        assert "limits.jobs" in third.send(server).json()["detail"]
        assert server.metric("reports_total", result="limited") == 2
        calm.finish()
        calm.send(server)
        assert third.send(server).status_code == 200, "a finished job makes room"


def test_a_claimed_world_size_allocates_nothing(server):
    before = psutil.Process(server.process.pid).memory_info().rss
    jobs = [SimulatedJob() for _ in range(50)]
    for job in jobs:
        assert post(server, job.id, with_rank(plain(job), world_size=131_072)).status_code == 200
    for job in jobs:
        wait_for(lambda job=job: server.get(f"/api/v1/jobs/{job.id}")["job"]["watched"], job.id)
    server.metrics()
    assert psutil.Process(server.process.pid).memory_info().rss - before < 30 * 2**20


def test_a_large_job_has_few_series_and_the_culprit_is_among_them(server):
    job = SimulatedJob(per_host=100)
    with job.reporting(server):
        job.deadlock(150)
        wait_for(lambda: server.metric("rank_blamed", training_job=job.id, rank="150"), "blame")
    own = [sample for sample in server.metrics() if sample.labels.get("training_job") == job.id]
    assert len({sample.labels["rank"] for sample in own if "rank" in sample.labels}) == 8
    assert server.metric("job_ranks_omitted", training_job=job.id) == 192
    assert server.metric("job_state", training_job=job.id, state="stalled") == 1
    assert server.metric("open_incidents", kind="collective_mismatch", severity="page") >= 1


def test_a_server_with_many_jobs_asks_for_fewer_polls(tmp_path):
    with Server(tmp_path) as server:
        pauses = []
        for _ in range(100):
            job = SimulatedJob(hosts=["node-a"])
            job.send(server)
            answer = server.request("GET", f"/api/v1/jobs/{job.id}?ranks=false")
            pauses.append(int(answer.headers["Poll-After"]))
    assert (pauses[0], pauses[-1]) == (0, 1)
