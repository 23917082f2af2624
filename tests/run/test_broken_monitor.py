"""Whatever befalls stallwatch, the job carries on, and the user is told once."""

import os
import shutil
import signal
import socket
import subprocess

import pytest

from tests.support import jobs
from tests.support.receivers import Inbox
from tests.support.tools import STALLWATCH, need_root, program, wait_for

SCRIPT = """
import os, time
from mpi4py import MPI

comm = MPI.COMM_WORLD
print("training")
while not comm.allreduce(os.path.exists("stop"), MPI.LOR):
    time.sleep(0.02)
for tag in range(250):  # Each is a new call, so the record must grow.
    comm.sendrecv(tag, 1 - comm.rank, tag, source=1 - comm.rank, recvtag=tag)
print(f"sum {comm.allreduce(comm.rank + 1)}")
"""


def start(tmp_path, options=(), **variables):
    (tmp_path / "train.py").write_text(SCRIPT)
    return jobs.start(
        tmp_path, tmp_path / "train.py", ranks=2, options=options, variables=variables
    )


def assert_unharmed(job, told):
    job.await_output(told)
    (job.folder / "stop").touch()
    assert job.finish() == 0, job.story()
    assert job.stdout.count("sum 3") == 2
    assert job.stderr.count(told) == 1, job.story()
    assert "Traceback" not in job.stderr
    assert not job.pages()
    wait_for(lambda: not job.processes(), "all processes to end")


@pytest.mark.parametrize("listens", [False, True], ids=["down", "never answers"])
def test_a_server_that_is_down_or_slow(listens, tmp_path):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        with start(tmp_path, ["--server", url]) as job:
            assert_unharmed(job, "unwatched")


@pytest.mark.parametrize(
    "answer",
    [
        (200, {}, "<html>a login page</html>"),
        (500, {}, "oops"),
        (200, {}, '{"interval_s": 0, "end": {"action": "kill", "incident": "x"}}'),
    ],
    ids=["not JSON", "an error", "an order that the job did not allow"],
)
def test_a_server_that_is_wrong(answer, tmp_path):
    with Inbox() as server:
        server.answer = lambda post: answer
        with start(tmp_path, ["--server", server.url]) as job:
            job.wait_for(lambda: len(server.attempts) >= 4, "reports")
            assert_unharmed(job, "unwatched")


def test_the_embedded_server_is_killed(tmp_path):
    with start(tmp_path) as job:
        job.await_watching()
        (server,) = job.processes_running("stallwatch_server.app.embedded")
        server.kill()
        assert_unharmed(job, "unwatched")


def test_the_sidecar_is_killed(tmp_path):
    with start(tmp_path) as job:
        job.await_watching()
        (sidecar,) = [p for p in job.processes_running("agent.sidecar") if "-m" in p.cmdline()]
        sidecar.kill()
        assert_unharmed(job, "the sidecar died")


def test_a_frozen_sidecar_holds_up_nothing_and_clears_up_once_it_thaws(tmp_path):
    with start(tmp_path) as job:
        job.await_watching()
        (sidecar,) = [p for p in job.processes_running("agent.sidecar") if "-m" in p.cmdline()]
        sidecar.suspend()
        (tmp_path / "stop").touch()
        job.await_output("sum 3", 2)
        job.process.terminate()  # Or it would wait some 20 s for the last report.
        job.finish()
        sidecar.resume()
        wait_for(lambda: not job.processes(), "all processes to end")
        assert not job.shared_folders()


def test_a_frozen_run_hears_the_order_to_end_its_job_once_it_thaws(tmp_path):
    script = "while [ ! -e hang ]; do echo; sleep 0.1; done; exec sleep 600"
    options = ["--stall-after", "1", "--act-after", "1", "--on-stall", "kill", "--grace", "1"]
    with jobs.Job(tmp_path, ["sh", "-c", script], options) as job:
        job.wait_for(job.document, "a document")
        job.process.send_signal(signal.SIGSTOP)
        (tmp_path / "hang").touch()
        job.page("blocked")
        (channel,) = (path for folder in job.shared_folders() for path in folder.iterdir())
        job.wait_for(lambda: b'"kill"' in channel.read_bytes(), "the order")
        job.process.send_signal(signal.SIGCONT)
        assert job.finish() == 124, job.story()


def test_run_itself_is_killed(tmp_path):
    with start(tmp_path) as job:
        job.await_watching()
        job.process.kill()
        (tmp_path / "stop").touch()
        wait_for(lambda: not job.processes(), "all processes to end")
        assert job.stdout.count("sum 3") == 2
        assert not job.shared_folders()


def test_shared_memory_is_missing(tmp_path):
    with start(tmp_path, STALLWATCH_SHM_DIR=tmp_path / "missing") as job:
        assert_unharmed(job, "no shared memory")


def test_shared_memory_is_deleted(tmp_path):
    with start(tmp_path) as job:
        job.await_watching()
        job.wait_for(job.document, "a document")
        (folder,) = job.shared_folders()
        shutil.rmtree(folder)
        assert_unharmed(job, "was deleted")
        assert not job.shared_folders()


def test_shared_memory_fills_up(tmp_path):
    need_root()
    small = tmp_path / "small"
    small.mkdir()
    (tmp_path / "train.py").write_text(SCRIPT)
    mounting = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=1m x "$0" && exec "$@"']
    launch = jobs.launcher("mpi4py", 2).command
    command = [*mounting, small, STALLWATCH, "run", "--", *launch, "train.py"]
    with jobs.Job(tmp_path, command, None, {"STALLWATCH_SHM_DIR": small}) as job:
        job.await_watching()
        filler = f"/proc/{job.process.pid}/root{small}/filler"
        subprocess.run([program("dd"), "if=/dev/zero", f"of={filler}"], capture_output=True)
        assert os.statvfs(filler).f_bavail == 0
        (tmp_path / "stop").touch()
        assert_unharmed(job, "No space left")
