"""Who may report, read and administer."""

import hashlib
import os
import re
import shutil
import ssl
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import trustme

from tests.support import jobs
from tests.support.receivers import Inbox
from tests.support.server import Server, command, free_port
from tests.support.simulation import SimulatedJob
from tests.support.tools import need_root, program, wait_for

REPORT, READ, ADMIN, ALICE, BOB = (
    f"{name}-token-0123456789" for name in ("report", "read", "admin", "alice", "bob")
)
CONFIG = f"""
report_token = "{REPORT}"
read_token = "{READ}"
admin_token = "{ADMIN}"
linger = 1
tokens = [{{user = "alice", token = "{ALICE}"}}, {{user = "bob", token = "{BOB}"}}]
"""
TERM_S = 3
SILENCE = {"seconds": 60, "kind": "straggler"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), CONFIG, token=ADMIN) as server:
        yield server
        assert "token-0123456789" not in server.log()


def status(server, method, path, token, **options):
    return server.request(method, path, token, **options).status_code


@pytest.mark.parametrize(
    ("token", "report", "read", "administer"),
    [
        (None, 401, 401, 401),
        ("not-a-token-of-this-server", 401, 401, 401),
        (REPORT, 200, 403, 403),
        (READ, 403, 200, 403),
        (ADMIN, 403, 200, 201),
    ],
)
def test_rights_are_separate(server, token, report, read, administer):
    job = SimulatedJob()
    job.send(server, REPORT)
    assert job.send(server, token).status_code == report
    assert status(server, "POST", f"/api/v1/jobs/{job.id}/token", token) == report
    for path in ("jobs", f"jobs/{job.id}", "incidents", "nodes", "silences"):
        assert status(server, "GET", f"/api/v1/{path}", token) == read
    assert status(server, "GET", "/metrics", token) == read
    assert status(server, "POST", "/api/v1/silences", token, json=SILENCE) == administer
    assert status(server, "GET", "/healthz", token) == 200


def test_a_jobs_token_is_good_for_reporting_on_that_job_only(server):
    job, other = SimulatedJob(), SimulatedJob()
    other.send(server, ALICE)
    tokens = server.request("POST", f"/api/v1/jobs/{job.id}/token", ALICE).json()
    report, read = tokens["report_token"], tokens["read_token"]
    server.restart()
    assert job.send(server, report).status_code == 200
    assert other.send(server, report).status_code == 403
    assert other.send(server, report.replace(job.id, other.id)).status_code == 401
    assert status(server, "GET", f"/api/v1/jobs/{job.id}", report) == 403
    assert status(server, "GET", f"/api/v1/jobs/{job.id}", report.replace("report", "read")) == 401
    assert status(server, "POST", f"/api/v1/jobs/{job.id}/token", report) == 403
    assert [one["id"] for one in server.get("/api/v1/jobs", read)["jobs"]] == [job.id]
    for token in (report, read):
        assert status(server, "POST", "/api/v1/silences", token, json=SILENCE) == 403


def test_one_user_cannot_touch_anothers_job(server):
    job = SimulatedJob(user="bob")
    path = f"/api/v1/jobs/{job.id}"

    def assert_closed_to_bob():
        assert status(server, "GET", path, BOB) == 404
        assert job.send(server, BOB).status_code == job.send(server, REPORT).status_code == 403
        assert status(server, "POST", f"{path}/token", BOB) == 403
        assert status(server, "POST", ack, BOB) == 404
        assert status(server, "POST", "/api/v1/silences", BOB, json=silence) == 404
        for what in ("jobs", "incidents", "nodes"):
            assert server.get(f"/api/v1/{what}", BOB)[what] == []
        assert job.id not in str(server.metrics(BOB))
        assert server.get(path, ALICE)["job"]["user"] == "alice", "the token says who it is"

    assert status(server, "POST", "/api/v1/silences", BOB, json={"seconds": 60}) == 201
    with job.reporting(server, ALICE):
        job.deadlock()
        [incident] = wait_for(lambda: server.incidents(job.id), "an incident")
        assert incident["held"] is None, "bob's silence covers his own jobs"
    ack, silence = f"{path}/incidents/{incident['id']}/ack", {"seconds": 60, "job": job.id}
    assert_closed_to_bob()
    assert server.request("POST", ack, ALICE).json()["acknowledged_by"] == "alice"
    own = server.request("POST", "/api/v1/silences", ALICE, json=silence).json()
    assert status(server, "DELETE", f"/api/v1/silences/{own['id']}", BOB) == 404

    job.finish()
    job.send(server, ALICE)
    wait_for(lambda: not server.get("/api/v1/jobs", active=True, name=job.id)["jobs"], "it to go")
    server.await_storage()
    assert_closed_to_bob()


def test_a_job_that_starts_while_the_server_is_away_is_watched_later(tmp_path):
    with Server(tmp_path, CONFIG, port=free_port(), token=ADMIN) as server:
        server.kill()
        options = ["--server", server.url, "--job", "early"]
        with jobs.Job(
            tmp_path / "job", ["sleep", "600"], options, {"STALLWATCH_TOKEN": ALICE}
        ) as job:
            job.await_output("unwatched until that changes")
            for _ in range(2):
                server.restart()
                job.wait_for(lambda: server.metric("reports_total", result="accepted"), "a report")
                server.await_storage()
            [listed] = server.get("/api/v1/jobs", ALICE)["jobs"]
            assert (listed["name"], listed["user"]) == ("early", "alice")
            [rank] = [one for one in job.processes() if one.name() == "sleep"]
            assert ALICE not in str(rank.environ())
            token = rank.environ()["STALLWATCH_REPORT_TOKEN"]
            assert SimulatedJob().send(server, token).status_code == 403
            assert SimulatedJob(job_id=listed["id"]).send(server, token + "x").status_code == 401


@pytest.mark.parametrize("is_away_at_first", [False, True])
def test_the_ranks_token_lasts_as_long_as_their_run(is_away_at_first, tmp_path):
    config = f"forget_after = {TERM_S}\n{CONFIG.replace('linger = 1', 'linger = 600')}"
    with Server(tmp_path, config, port=free_port(), token=ADMIN) as server:
        if is_away_at_first:
            server.kill()
        command = ["sh", "-c", "echo $STALLWATCH_REPORT_TOKEN; exec cat"]
        variables = {
            "STALLWATCH_TOKEN": ALICE,
            "STALLWATCH_JOB_ID": "long",
            "STALLWATCH_WEBHOOK": "",
        }
        with jobs.Job(tmp_path / "job", command, ["--server", server.url], variables) as job:
            token = job.wait_for(lambda: job.stdout.strip(), "the token")

            def is_good(token=token):
                # The token is looked at before the body, which is no report.
                return status(server, "POST", "/api/v1/jobs/long/reports", token, json={}) == 422

            if is_away_at_first:
                server.start()
            job.wait_for(is_good, "the claim")
            server.await_storage()
            server.restart()  # It now knows the key, and no lease.
            outlasted_at = time.monotonic() + TERM_S
            job.wait_for(lambda: time.monotonic() > outlasted_at and is_good(), "a renewal")
            assert not is_good(re.sub("~[0-9a-f]+", "", token))
            job.process.kill()

            # Neither the token's own use renews it, nor a later job of the same id.
            later = server.request("POST", "/api/v1/jobs/long/token", ALICE).json()
            lease = {"Stallwatch-Lease": re.search("~([0-9a-f]+)", token)[1]}

            def has_lapsed():
                assert is_good(later["report_token"])
                server.request("GET", "/api/v1/jobs/long", later["read_token"], lease)
                return not is_good()

            wait_for(has_lapsed, "the token to lapse")


def test_another_server_with_the_same_key_learns_of_a_lease_from_a_poll(server, tmp_path):
    job, secret = SimulatedJob(), "stays-with-run"
    path = f"/api/v1/jobs/{job.id}"
    claim = {"lease": hashlib.sha256(secret.encode()).hexdigest()[:32]}
    tokens = server.request("POST", f"{path}/token", ALICE, json=claim).json()
    (tmp_path / "data").mkdir()
    shutil.copy(server.folder / "data/token.key", tmp_path / "data")
    with Server(tmp_path, CONFIG.replace("linger = 1", "linger = 600")) as other:
        assert job.send(other, tokens["report_token"]).status_code == 401
        other.request("GET", path, tokens["read_token"], {"Stallwatch-Lease": secret})
        assert job.send(other, tokens["report_token"]).status_code == 200


def test_a_leased_token_lapses_with_a_job_that_has_ended(server):
    job = SimulatedJob()
    path = f"/api/v1/jobs/{job.id}"
    tokens = server.request("POST", f"{path}/token", ALICE, json={"lease": "a" * 32}).json()
    job.finish()
    assert job.send(server, tokens["report_token"]).status_code == 200
    wait_for(lambda: not server.get("/api/v1/jobs", active=True, name=job.id)["jobs"], "it to go")
    assert job.send(server, tokens["report_token"]).status_code == 401
    assert status(server, "GET", path, tokens["read_token"]) == 200


def test_another_web_site_cannot_post(server):
    headers = {"Sec-Fetch-Site": "cross-site"}
    assert status(server, "POST", "/api/v1/silences", ADMIN, json=SILENCE, headers=headers) == 403


def test_it_will_not_listen_beyond_loopback_without_tokens(tmp_path):
    done = command(tmp_path, "serve", "--listen", "0.0.0.0:0")
    assert done.returncode == 2
    assert "--report-token-file" in done.stderr


def test_tls(tmp_path):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    with Server(tmp_path, 'tls_cert = "pem"\ntls_key = "pem"', verify=trust) as server:
        assert server.url.startswith("https://")
        refused = command(tmp_path, "status", "--server", server.url)
        assert "--ca-file" in refused.stderr
        with Inbox() as proxy:
            arguments = ["--server", server.url, "--ca-file", "ca.pem", "--job", "secure"]
            proxies = {"HTTP_PROXY": proxy.url, "HTTPS_PROXY": proxy.url}
            assert command(tmp_path, "run", *arguments, "--", "true", **proxies).returncode == 0
        wait_for(lambda: server.get("/api/v1/jobs", name="secure")["jobs"], "the job's report")


@pytest.fixture
def munge_socket():
    need_root()
    executable = program("munged")
    # Other users must be able to reach the socket, which they cannot in pytest's folders.
    folder = Path(tempfile.mkdtemp(prefix="stallwatch-munge-"))
    folder.chmod(0o755)
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "key").chmod(0o600)
    files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
    daemon = subprocess.Popen([executable, "-F", "--force", f"--socket={folder}/socket", *files])
    try:
        wait_for((folder / "pid").exists, "munged")
        yield folder / "socket"
    finally:
        daemon.kill()
        daemon.wait()
        shutil.rmtree(folder)


def test_a_munge_credential_proves_the_user(tmp_path, munge_socket):
    def credential(user, text="stallwatch"):
        making = ["munge", "--socket", munge_socket, "--string", text]
        made = subprocess.check_output(making, user=user, cwd="/", text=True)
        return {"Authorization": f"Munge {made.strip()}"}

    config = f'munge = true\nmunge_socket = "{munge_socket}"\nadmins = ["root"]'
    job = SimulatedJob(user="somebody-else")
    path = f"/api/v1/jobs/{job.id}"
    with Server(tmp_path, config) as server:
        used = credential("nobody")
        tokens = server.request("POST", f"{path}/token", headers=used).json()
        assert job.send(server, tokens["report_token"]).status_code == 200
        assert status(server, "GET", path, None, headers=used) == 401
        assert status(server, "GET", path, None, headers=credential("nobody", "slurm")) == 401
        assert status(server, "GET", path, None, headers=credential("daemon")) == 404
        own = server.request("GET", path, headers=credential("nobody"))
        assert own.json()["job"]["user"] == "nobody"

        variables = {"STALLWATCH_SERVER": server.url, "STALLWATCH_MUNGE_SOCKET": str(munge_socket)}
        assert command(tmp_path, "run", "--job", "mine", "--", "true", **variables).returncode == 0
        listed = command(tmp_path, "status", **variables).stdout
        assert job.id in listed
        assert "mine-" in listed
