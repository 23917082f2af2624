"""``status``, ``why``, ``ack``, ``silence`` and ``nodes``, as a user types them."""

import json
import re
import subprocess
import sys

import pytest

from stallwatch_cli.render import render_document
from stallwatch_server.document.model import Abstention, Document, JobSummary, Quiet, read_document
from tests.support.server import Server, clean_environment, command, free_port
from tests.support.simulation import SimulatedJob
from tests.support.tools import STALLWATCH, wait_for

STEERING = "\x1b]0;title\x07\r"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A server with one healthy job, and one whose names would steer a terminal."""
    healthy = SimulatedJob(name="fine")
    stuck = SimulatedJob(hosts=["node-a", f"bad{STEERING}"], user=STEERING, scheduler_id="4711")
    stuck.where += STEERING
    with (
        Server(tmp_path_factory.mktemp("server")) as server,
        stuck.reporting(server),
        healthy.reporting(server),
    ):
        stuck.block()
        wait_for(lambda: server.metric("open_incidents", severity="page"), "a page")

        def stallwatch(*arguments):
            done = command(server.folder, *arguments, STALLWATCH_SERVER=server.url)
            assert not {"\x1b", "\x07"} & set(done.stdout + done.stderr + server.log())
            return done

        yield stallwatch, stuck, healthy, server


def test_status_puts_the_worst_first(cluster):
    stallwatch, stuck, healthy, _ = cluster
    tally, _, first, second = stallwatch("status").stdout.splitlines()
    assert tally.startswith("2 jobs: 1 stalled, 1 running")
    assert first.startswith(stuck.id)
    assert "a rank is blocked, rank 2" in first
    assert second.startswith(healthy.id)


def test_why_finds_a_job_by_any_of_its_names(cluster):
    stallwatch, stuck, *_ = cluster
    text = stallwatch("why", "4711").stdout
    assert text.startswith(f"stallwatch: {stuck.id} is stalled: a rank is blocked")
    assert all(part in text for part in ("train.py:58", "ranks 0-1,3", "Fix:", "Stacks"))
    assert "is running" in stallwatch("why", "fine").stdout
    unknown = stallwatch("why", "4712")
    assert unknown.returncode == 2
    assert "has no job 4712" in unknown.stderr


def test_a_saved_bundle_is_read_without_a_server(cluster, tmp_path):
    stallwatch, stuck, *_ = cluster
    live = stallwatch("why", stuck.id, "--save", tmp_path / "bundle.json").stdout
    assert command(tmp_path, "why", "--from", "bundle.json").stdout == live
    document = json.loads(command(tmp_path, "why", "--from", "bundle.json", "--json").stdout)
    assert len(document["ranks"]) == 4
    assert document["stacks"][0]["ranks"] == [2]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "is not JSON"),
        ("[" * 100_000, "is not JSON"),
        ("[]", "has no schema_version"),
        ('{"schema_version": 2}', "saved by a newer stallwatch"),
        ('{"schema_version": 1, "job": {"id": 5}}', "is damaged at job.id"),
    ],
    ids=range(5),
)
def test_a_bundle_that_cannot_be_read(tmp_path, content, complaint):
    (tmp_path / "bundle").write_text(content)
    with pytest.raises(ValueError, match=complaint):
        read_document(tmp_path / "bundle")


def test_ack_silence_and_nodes(cluster):
    stallwatch, stuck, *_ = cluster
    assert "is acknowledged" in stallwatch("ack", "4711").stdout
    assert "no open incident" in stallwatch("ack", "fine").stderr
    lift = stallwatch("silence", "4711", "--for", "2h", "--reason", "disk swap").stdout.split()[-3:]
    listed = stallwatch("silence").stdout
    assert f"job {stuck.id}" in listed
    assert "disk swap" in listed
    assert "are sent again" in stallwatch(*lift).stdout
    _, host = stallwatch("nodes").stdout.splitlines()
    assert host.startswith("bad")
    assert host.endswith("1 blocked")


def test_lists_are_paged(cluster):
    _, stuck, healthy, server = cluster
    first = server.get("/api/v1/jobs", limit=1)
    second = server.get("/api/v1/jobs", limit=1, cursor=first["next"])
    assert [job["id"] for job in first["jobs"] + second["jobs"]] == [healthy.id, stuck.id]
    assert second["next"] is None


def test_a_server_that_is_not_there(tmp_path):
    done = command(tmp_path, "status", "--server", f"127.0.0.1:{free_port()}")
    assert done.returncode == 2
    assert "Connection refused" in done.stderr


def test_a_flag_overrides_the_variable_of_its_twin(tmp_path, inbox):
    token, stale = "a" * 32, "b" * 32
    (tmp_path / "token").write_text(token)
    (tmp_path / "stale").write_text(stale)
    (tmp_path / "webhook").write_text(inbox.url)
    with Server(tmp_path, f'admin_token = "{token}"', token=token) as server:
        for flag, variable in [
            ("--token-file=./token", {"STALLWATCH_TOKEN": stale}),
            (f"--token={token}", {"STALLWATCH_TOKEN_FILE": "./stale"}),
        ]:
            done = command(tmp_path, "status", "--server", server.url, flag, **variable)
            assert done.returncode == 0, done.stderr
    options = ["--webhook-file=webhook", "--stall-after=1", "--on-stall=kill"]
    job = [sys.executable, "-c", "import time; time.sleep(600)"]
    done = command(tmp_path, "run", *options, "--", *job, STALLWATCH_WEBHOOK="no address")
    assert done.returncode == 124, done.stderr
    assert inbox.await_count(1)


def test_a_job_with_an_embedded_server_is_found_while_it_runs_and_after(tmp_path, inbox):
    (tmp_path / "train.py").write_text("import sys\nsys.stdin.read()\n")
    options = ["--stall-after", "1", "--webhook", inbox.url]
    with subprocess.Popen(
        [STALLWATCH, "run", *options, "--", sys.executable, "train.py"],
        env=clean_environment(tmp_path, SLURM_JOB_ID="4711"),
        cwd=tmp_path,
        stdin=subprocess.PIPE,
    ):
        [page] = inbox.await_count(1)
        wait_for(lambda: list(tmp_path.glob("state/stallwatch/jobs/*.json")), "its document")
        assert "1 stalled" in command(tmp_path, "status").stdout
        # The home folder is shared with a later job, whose server is on another host's loopback.
        elsewhere = {"url": f"http://127.0.0.1:{free_port()}", "host": "another host"}
        (tmp_path / "state/stallwatch/jobs/other.server").write_text(json.dumps(elsewhere))
        (tmp_path / "state/stallwatch/jobs/other.json").touch()
        assert page["incident"]["id"] in command(tmp_path, "ack", "train").stdout
        assert "cannot reach" in command(tmp_path, "ack", "other").stderr
    for name in ("train", "4711"):
        text = command(tmp_path, "why", name).stdout
        assert "has finished" in text
        assert "train.py:2" in text


def test_a_users_webhook_is_served_for_a_job_on_a_central_server(tmp_path, inbox):
    (tmp_path / "train.py").write_text("import sys\nsys.stdin.read()\n")
    with Server(tmp_path) as server:
        options = ["--server", server.url, "--stall-after", "1", "--webhook", inbox.url]
        with subprocess.Popen(
            [STALLWATCH, "run", *options, "--", sys.executable, "train.py"],
            env=clean_environment(tmp_path),
            cwd=tmp_path,
            stdin=subprocess.PIPE,
        ):
            [page] = inbox.await_count(1)
        assert inbox.await_count(2)[-1]["event"] == "resolved"
        [incident] = server.incidents(page["job"]["id"])
        assert (incident["id"], incident["deliveries"]) == (page["incident"]["id"], [])


def test_a_document_of_a_newer_server_is_shown(cluster, tmp_path):
    _, stuck, _, server = cluster
    document = server.get(f"/api/v1/jobs/{stuck.id}") | {"weather": "fine"}
    document["incidents"][0] |= {"kind": "cosmic_ray", "energy": 3}
    (tmp_path / "newer.json").write_text(json.dumps(document))
    shown = command(tmp_path, "why", "--from", "newer.json").stdout
    assert shown.startswith(f"stallwatch: {stuck.id} is stalled: cosmic ray (likely")


@pytest.mark.parametrize("seconds", [42.2, None])
def test_why_explains_a_quiet_job(seconds):
    job = JobSummary(id="train", name="train", state="running", world_size=2, watched=2)
    reasons = {"blocked": "idle for 18 s", "rank_failed": "all run", "rank_stopped": "all run"}
    quiet = Quiet(
        waits_for=f"Rank 0 waits for rank 1.{STEERING}",
        pages_in_seconds=seconds,
        abstentions=[Abstention(rule=rule, reason=reason) for rule, reason in reasons.items()],
    )
    assert render_document(Document(job=job, quiet=quiet), color=False).splitlines()[2:] == [
        r"  Rank 0 waits for rank 1.\x1b]0;title\x07\r",
        *(["  It pages in about 42 s if nothing changes."] if seconds else []),
        "  Not found so far:",
        "    blocked: idle for 18 s",
        "    rank_failed, rank_stopped: all run",
    ]


def test_why_says_when_a_real_job_that_is_quiet_would_page(tmp_path):
    with subprocess.Popen(
        [STALLWATCH, "run", "--stall-after", "20m", "--", sys.executable, "-c", "open(0).read()"],
        env=clean_environment(tmp_path),
        cwd=tmp_path,
        stdin=subprocess.PIPE,
    ):
        wait_for(lambda: list(tmp_path.glob("state/stallwatch/jobs/*.json")), "its document")

        def explained():
            return re.search(r"It pages in about (\d+) min if", command(tmp_path, "why").stdout)

        wait_for(lambda: (found := explained()) and 10 < int(found[1]) <= 20, "the reason")
