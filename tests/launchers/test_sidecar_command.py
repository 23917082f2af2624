"""``stallwatch sidecar`` beside jobs that have only the probe."""

import os
import shlex
import sys

import psutil
import pytest

from tests.deploy.machines import USER, as_user, machine, users_folder
from tests.support import jobs
from tests.support.server import Server, command
from tests.support.tools import STALLWATCH

SITE_TOKEN, ADMIN_TOKEN = "site-" + "s" * 24, "admin-" + "a" * 24


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = f'report_token = "{SITE_TOKEN}"\nadmin_token = "{ADMIN_TOKEN}"\n'
    with Server(tmp_path_factory.mktemp("server"), config, token=ADMIN_TOKEN) as server:
        yield server


@pytest.fixture
def memory(tmp_path):
    (tmp_path / "shm").mkdir()
    return tmp_path / "shm"


def service(folder, server, memory, *options, **variables):
    variables |= {"STALLWATCH_SHM_DIR": memory, "STALLWATCH_TOKEN": SITE_TOKEN}
    words = [STALLWATCH, "sidecar", "--server", server.url, *options]
    return jobs.Job(folder / "service", words, None, variables)


def probed_job(folder, memory, script, *args, **variables):
    folder.mkdir()
    probe = command(folder, "sidecar", "--copy-probe", folder / "probe").stdout.strip()
    variables |= {
        "PYTHONPATH": f"{probe}{os.pathsep}{jobs.LIBRARY}",
        "STALLWATCH_SHM_DIR": memory,
        "FRAMEWORK": "mpi4py",
        "CULPRIT": 1,
    }
    words = [*jobs.launcher("mpi4py", 2).command, script, *args]
    return jobs.Job(folder, words, None, variables, cwd=jobs.JOBS)


def summary(server, job_id):
    return server.request("GET", f"/api/v1/jobs/{job_id}").json().get("job", {})


def test_it_diagnoses_a_job_and_ends_it_if_asked_to(server, memory, tmp_path):
    wishes = {"STALLWATCH_STALL_AFTER": 2, "STALLWATCH_ON_STALL": "kill"}
    options = ("--job-id", "pod-1", "--once", "--log-file", "log")
    with (
        service(tmp_path, server, memory, *options) as sidecar,
        probed_job(
            tmp_path / "a", memory, "absent.py", "lock", STALLWATCH_JOB_ID="pod-1", **wishes
        ) as job,
        probed_job(tmp_path / "b", memory, "uneven.py", "exit", 0, STALLWATCH_JOB_ID="pod-2"),
    ):
        assert job.finish() != 0
        assert sidecar.finish() == 0
    (incident,) = server.incidents("pod-1")
    assert (incident["kind"], incident["ranks"]) == ("blocked", [1])
    assert any((line["where"] or "").startswith("absent.py:") for line in incident["evidence"])
    assert not summary(server, "pod-2")
    assert not list(memory.glob("*pod-1"))
    log = (sidecar.folder / "log").read_text()
    assert all(text in log for text in ("looking for pod-1", "order to kill is taken")), log
    assert SITE_TOKEN not in log


def test_a_service_that_comes_late_or_again_takes_jobs_up(server, memory, tmp_path):
    with probed_job(tmp_path / "a", memory, "healthy.py", "steady", PAUSE=300) as job:
        job.await_output("training", 2)
        (folder,) = memory.iterdir()
        job_id = folder.name.split("-", 2)[2]
        steps = 0
        for turn in ("first", "second"):
            with service(tmp_path / turn, server, memory) as sidecar:
                sidecar.await_output(f"watching {job_id}")
                steps = sidecar.wait_for(
                    lambda steps=steps: (
                        (now := summary(server, job_id).get("steps", 0)) > steps + 20 and now
                    ),
                    "more steps",
                )
                (child,) = psutil.Process(sidecar.process.pid).children()
                assert SITE_TOKEN not in "".join(child.environ().values())
                sidecar.process.terminate()
                assert sidecar.finish() == 0
                assert not child.is_running()
        assert job.process.poll() is None
    assert summary(server, job_id)["watched"] == 2
    assert server.incidents(job_id) == []


def test_a_wrong_setting_of_one_job_is_named_and_harms_no_other(server, memory, tmp_path):
    wrong = {"STALLWATCH_JOB_ID": "wrong", "STALLWATCH_STALL_AFTER": "soon"}
    with (
        service(tmp_path, server, memory) as sidecar,
        probed_job(tmp_path / "a", memory, "uneven.py", "exit", 0, **wrong) as first,
        probed_job(
            tmp_path / "b", memory, "healthy.py", "steady", PAUSE=1, STALLWATCH_JOB_ID="right"
        ),
    ):
        assert first.finish() == 0
        sidecar.await_output("wrong is not watched: --stall-after")
        sidecar.await_output("right has left this node")
    assert summary(server, "right")["state"] == "finished"


def test_as_root_it_serves_a_user_as_that_user_and_under_an_id_of_theirs(server, tmp_path):
    script = "import stallwatch, sys; stallwatch.step(); sys.stdin.read()"
    probe = command(tmp_path, "sidecar", "--copy-probe", tmp_path / "probe").stdout.strip()
    job = ["env", f"PYTHONPATH={probe}", "STALLWATCH_JOB_ID=theirs", sys.executable, "-c", script]
    both = (
        f"{STALLWATCH} sidecar --once --server {server.url} & "
        f"{shlex.join([*as_user(), *job])}; wait"
    )
    words = [*machine("node", users_folder(tmp_path)), "sh", "-c", both]
    job_id = f"theirs-u{USER.pw_uid}"
    with jobs.Job(tmp_path, words, None, {"STALLWATCH_TOKEN": SITE_TOKEN}) as node:
        node.wait_for(lambda: summary(server, job_id).get("watched"), "a report")
        node.process.stdin.close()
        assert node.finish() == 0
    assert summary(server, job_id)["user"] == USER.pw_name
    assert not summary(server, "theirs")


def test_bad_options_are_named(server, tmp_path):
    (tmp_path / "stallwatch").mkdir()
    address = ("--server", server.url)
    for options, variables, complaint in [
        ((), {}, "say where reports go"),
        ((*address, "--job-id", "a b"), {}, "STALLWATCH_JOB_ID must be"),
        (address, {"STALLWATCH_SHM_DIR": str(tmp_path / "none")}, "cannot read"),
        (("--copy-probe", tmp_path), {}, "is in use"),
    ]:
        done = command(tmp_path, "sidecar", *options, **variables)
        assert done.returncode == 2
        assert complaint in done.stderr
