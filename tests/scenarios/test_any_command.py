"""Wrappers, notebooks, --progress, users without privileges, and what must stay on the node."""

import sys
import textwrap
import time

from jupyter_client import BlockingKernelClient

from tests.deploy import machines
from tests.scenarios.rows.absence import QUICK, STALL_AFTER_S
from tests.support import jobs
from tests.support.receivers import Inbox
from tests.support.tools import STALLWATCH

SECRETS = ("from-the-environment", "after-an-option", "in-a-url", "to-a-child")
ASKS = """
    import ctypes, os
    from mpi4py import MPI

    if os.environ.get("UNTRACEABLE"):
        ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE
    for step in range(9):
        if step == 5 and MPI.COMM_WORLD.rank == 1:
            os.read(os.pipe()[0], 1)
        MPI.COMM_WORLD.allreduce(1)
"""


def write(folder, name, text):
    (folder / name).write_text(textwrap.dedent(text))
    return name


def test_progress_tells_steps_from_other_output(tmp_path):
    script = "seq -f 'Up. %g' 100 100 500; while :; do echo still here; sleep 0.3; done"
    with jobs.Job(tmp_path, ["sh", "-c", script], (*QUICK, "--progress", r"Up\. (\d+)")) as job:
        assert job.page()["kind"] == "blocked"
        assert job.stdout.startswith("Up. 100\nUp. 200\n")
        assert job.events()[0]["job"]["steps"] == 500


def test_a_script_under_a_shell_is_diagnosed_as_itself(tmp_path):
    script = f"sleep 999 & {sys.executable} wave_u_net.py | tee $OUT/log; echo done"
    with jobs.Job(
        tmp_path, ["sh", "-c", script], QUICK, {"FRAMEWORK": "python"}, cwd=jobs.JOBS
    ) as job:
        assert job.page()["kind"] == "input_stall", job.story()


def test_a_helper_in_the_background_is_no_exit_hang(tmp_path):
    serves = "import threading; threading.Thread(target=threading.Event().wait).start()"
    trains = "for n in $(seq 12); do echo; sleep .4; done"
    script = f"{sys.executable} -c '{serves}' & {trains}; kill $!"
    with jobs.Job(tmp_path, ["sh", "-c", script], QUICK) as job:
        assert (job.finish(), job.pages()) == (0, []), job.story()


def test_an_idle_notebook_pages_nobody_but_a_cell_that_hangs_does(tmp_path):
    connection = tmp_path / "kernel.json"
    kernel = [sys.executable, "-m", "ipykernel_launcher", "--transport=ipc", "-f", connection]
    with jobs.Job(tmp_path, kernel, QUICK, {"IPYTHONDIR": tmp_path}) as job:
        job.await_output("--existing")
        client = BlockingKernelClient(connection_file=str(connection))
        client.load_connection_file()
        client.ip = str(tmp_path / client.ip)
        client.start_channels()
        try:
            client.execute("import stallwatch\nfor _ in range(9): stallwatch.step()", reply=True)
            time.sleep(2 * STALL_AFTER_S + 1)  # The person must outlast --stall-after.
            assert not job.pages(), job.story()
            client.execute("import threading; threading.Event().wait()")
            assert job.page()["kind"] == "blocked"
        finally:
            client.stop_channels()


def page_of_a_plain_user(folder, **variables):
    machines.users_folder(folder)
    run = [STALLWATCH, "run", *QUICK, "--", *jobs.launcher("mpi4py", 2).command]
    command = [*machines.machine("node", folder), *machines.as_user(), *run]
    with jobs.Job(folder, [*command, write(folder, "train.py", ASKS)], None, variables) as job:
        page = job.page()
        assert (page["kind"], page["ranks"]) == ("blocked", [1]), job.story()
        assert job.events()[0]["job"]["user"] == machines.USER.pw_name
        return page


def test_a_user_without_privileges_gets_the_line(tmp_path):
    first = page_of_a_plain_user(tmp_path)["evidence"][0]
    assert (first["what"], first["where"]) == ("waits to read a pipe", "train.py:9")


def test_where_tracing_is_forbidden_it_names_the_rank_and_what_it_could_not_see(tmp_path):
    page = page_of_a_plain_user(tmp_path, UNTRACEABLE="1")
    assert any("not permitted" in line["what"] for line in page["evidence"]), page


def test_no_secret_reaches_a_report(tmp_path):
    source = """
        import os, subprocess, sys, threading

        key = os.environ["HUB_API_KEY"]
        subprocess.Popen([sys.executable, "-c", "input()", "--password", "to-a-child"])
        threading.Thread(target=lambda: threading.Event().wait()).start()
        raise OSError(f"no luck with {key}, {sys.argv[2]} or https://me:in-a-url@hub")
    """
    command = [sys.executable, write(tmp_path, "train.py", source), "--token", "after-an-option"]
    variables = {"HUB_API_KEY": "from-the-environment"}
    with (
        Inbox() as server,
        jobs.Job(tmp_path, command, ("--server", server.url), variables) as job,
    ):

        def sent():
            return b"".join(post.body for post in server.taken).decode(errors="replace")

        job.wait_for(lambda: "relatives" in sent() and "no luck" in sent(), "a full report")
        assert not [secret for secret in SECRETS if secret in sent()]
