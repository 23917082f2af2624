"""A server with default settings, on a host that other users share."""

import contextlib
import http.client
import json
import os
import pwd
import resource
import socket
import struct
import subprocess
import sys

import msgspec
import pytest

from stallwatch_server.auth import local_users
from tests.support import jobs
from tests.support.server import Server, clean_environment, command
from tests.support.simulation import SimulatedJob
from tests.support.tools import STALLWATCH, need_root, wait_for

ALICE, BOB = (pwd.getpwnam(name) for name in ("daemon", "nobody"))


def address(url):
    host, _, port = url.removeprefix("http://").rpartition(":")
    return host, int(port)


def ask(user, url, method, path, body=None, **headers):
    """The kernel takes a socket to be its maker's."""
    need_root()
    os.seteuid(user.pw_uid)
    try:
        own = socket.socket()
    finally:
        os.seteuid(0)
    with contextlib.closing(http.client.HTTPConnection(*address(url))) as connection:
        connection.sock = own
        own.connect(address(url))
        headers["Content-Type"] = "application/json"
        connection.request(method, path, body and msgspec.json.encode(body), headers)
        response = connection.getresponse()
        text = response.read().decode()
    return response.status, json.loads(text) if text.startswith("{") else text


def report(user, server, job):
    path = f"/api/v1/jobs/{job.id}/reports"
    return [ask(user, server.url, "POST", path, each)[0] for each in job.reports()][-1]


def test_users_have_their_own_jobs_and_nobody_elses(tmp_path, inbox):
    job = SimulatedJob(user="root")
    job.steady = True
    with Server(tmp_path, f'webhook = "{inbox.url}"') as server:
        assert report(ALICE, server, job) == 200
        assert report(BOB, server, job) == 403
        path = f"/api/v1/jobs/{job.id}"
        assert ask(ALICE, server.url, "GET", path)[1]["job"]["user"] == ALICE.pw_name
        assert ask(BOB, server.url, "GET", path)[0] == 404
        assert ask(BOB, server.url, "GET", "/api/v1/jobs")[1]["jobs"] == []
        assert server.get(path)["job"]["id"] == job.id

        _, silence = ask(BOB, server.url, "POST", "/api/v1/silences", {"seconds": 29 * 86400})
        assert silence["user"] == BOB.pw_name
        job.deadlock()
        report(ALICE, server, job)
        inbox.await_event(job.id, "firing")
        assert job.id in ask(BOB, server.url, "GET", "/metrics")[1]
        assert ask(BOB, server.url, "GET", "/healthz")[0] == 200


def test_a_job_from_before_users_were_told_apart_stays_its_users(tmp_path):
    job = SimulatedJob(user=ALICE.pw_name)
    with Server(tmp_path) as server:
        job.send(server)
        assert (report(ALICE, server, job), report(BOB, server, job)) == (200, 403)


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
@pytest.mark.parametrize("has_netlink", [True, False])
def test_the_kernel_names_the_user_of_an_open_connection_only(host, has_netlink, monkeypatch):
    if not has_netlink:
        monkeypatch.setattr(local_users, "_NETLINK_SOCK_DIAG", 9999)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as listener:
        with socket.create_connection(listener.getsockname()[:2]) as client:
            ends = client.getsockname(), client.getpeername()
            assert local_users.uid_of(*ends) == os.geteuid()
        assert local_users.uid_of(*ends) is None
        assert local_users.uid_of(ends[1], (host, 1)) is None


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:1", 200), ("[::1]", 200), ("watch.example", 200), ("rebound.example", 403)],
)
def test_another_sites_name_is_refused(tmp_path, host, status):
    with Server(tmp_path, 'public_url = "https://watch.example"') as server:
        assert server.request("GET", "/api/v1/jobs", headers={"Host": host}).status_code == status


def test_the_database_is_private_in_an_open_folder(tmp_path):
    (tmp_path / "data").mkdir(0o755)
    (tmp_path / "data/stallwatch.db").touch(0o644)
    with Server(tmp_path) as server:
        SimulatedJob().send(server)
        server.await_storage()
        modes = {path.name: path.stat().st_mode & 0o777 for path in (tmp_path / "data").iterdir()}
    assert "stallwatch.db-wal" in modes
    assert set(modes.values()) == {0o600}


def test_credentials_that_are_costly_to_check_have_a_rate(tmp_path):
    with Server(tmp_path, 'read_token = "a-token-0123456789"') as server:

        def is_limited():
            return server.request("GET", "/api/v1/jobs", "swp.made-up").status_code == 429

        wait_for(lambda: any(is_limited() for _ in range(500)), "a refusal")
        assert server.request("GET", "/api/v1/jobs", "a-token-0123456789").status_code == 200


def test_silent_connections_keep_no_page_from_going_out(tmp_path, inbox):
    job = SimulatedJob()
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    server = Server(tmp_path, f'webhook = "{inbox.url}"', prefix=["prlimit", "--nofile=1024"])
    with server, contextlib.ExitStack() as stack:
        idle = [
            stack.enter_context(socket.create_connection(address(server.url))) for _ in range(1100)
        ]
        with job.reporting(server):
            job.deadlock()
            inbox.await_event(job.id, "firing")
        assert server.get("/healthz")["status"] == "ok"
        idle[-1].settimeout(120)
        with contextlib.suppress(ConnectionResetError):
            assert idle[-1].recv(1) == b""
        assert len(server.log()) < 2000


def test_unfinished_bodies_have_a_joint_limit(tmp_path):
    size = 2**20
    head = f"POST /api/v1/jobs/a/reports HTTP/1.1\r\nContent-Length: {size}\r\n\r\n".encode()
    with (
        Server(tmp_path, f"limits.report_bytes = {size}") as server,
        contextlib.ExitStack() as stack,
    ):
        for _ in range(40):
            sender = stack.enter_context(socket.create_connection(address(server.url)))
            sender.sendall(head + bytes(size - 1))
        wait_for(lambda: server.metric("reports_total", result="limited") >= 36, "refusals")
        assert SimulatedJob().send(server).status_code == 200


def test_endless_headers_are_refused(tmp_path):
    with Server(tmp_path) as server, socket.create_connection(address(server.url)) as sender:
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        with pytest.raises(ConnectionError):
            sender.sendall(b"GET / HTTP/1.1\r\nLong: " + b"x" * 2**26)
        assert server.get("/healthz")["status"] == "ok"


def test_run_says_when_its_page_is_silenced(tmp_path):
    with Server(tmp_path / "server") as server:
        server.request("POST", "/api/v1/silences", json={"seconds": 600})
        options = ["--server", server.url]
        with jobs.start(
            tmp_path, "uneven.py", ranks=2, args=["barrier", "-1"], options=options
        ) as job:
            job.await_output("nobody was paged: the page is silenced")


def test_another_user_can_neither_read_runs_secrets_nor_use_its_token(tmp_path):
    script = "import os; print(os.environ['STALLWATCH_SERVER'], flush=True); input()"
    options = ["--webhook", "http://127.0.0.1/hunter2", "--token=hunter2"]
    with jobs.Job(tmp_path, [sys.executable, "-c", script], options) as job:
        job.await_output("http://")
        assert not any("hunter2" in str(each.cmdline()) for each in job.processes())
        given = job.processes_running("input()")[-1].environ()
        path = f"/api/v1/jobs/{given['STALLWATCH_JOB_ID']}/reports"
        token = {"Authorization": f"Bearer {given['STALLWATCH_REPORT_TOKEN']}"}
        assert ask(BOB, job.stdout.strip(), "POST", path, {"version": 1}, **token)[0] == 403


@pytest.mark.parametrize("why", ["STALLWATCH_DISABLE", "STALLWATCH_SHM_DIR"])
def test_an_unwatched_command_gets_no_secret_either(tmp_path, why):
    secrets = {"STALLWATCH_WEBHOOK": "http://127.0.0.1/hunter2", "STALLWATCH_TOKEN": "hunter2"}
    shown = command(tmp_path, "run", "--", "env", **secrets, **{why: "/nowhere"}).stdout
    assert "PATH=" in shown
    assert "hunter2" not in shown


def test_a_variable_is_never_the_target_of_silence(tmp_path):
    with Server(tmp_path) as server:
        variables = {f"STALLWATCH_{name}": "1" for name in ("HOST", "ALL", "LIFT", "REASON")}
        done = command(tmp_path, "silence", "--server", server.url, **variables)
        assert done.stdout == "No silence is in force.\n"


def test_serve_reads_a_share_as_run_does(tmp_path):
    with Server(tmp_path, 'straggler_cost = "30%"', STALLWATCH_IMBALANCE="10%") as server:
        assert server.get("/healthz")["status"] == "ok"


def test_a_verdict_is_printed_under_an_ascii_locale(tmp_path):
    job = SimulatedJob(hosts=["knoten-ä", "nœud"])
    job.steady = True
    job.deadlock()
    with Server(tmp_path) as server, job.reporting(server):
        wait_for(lambda: server.incidents(job.id), "the incident")
        (tmp_path / "saved.json").write_text(json.dumps(server.get(f"/api/v1/jobs/{job.id}")))
    strict = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    words = [STALLWATCH, "why", "--from", tmp_path / "saved.json"]
    assert b"n\\u0153ud" in subprocess.check_output(
        words, env=clean_environment(tmp_path, **strict)
    )
