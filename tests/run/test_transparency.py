"""Under ``run`` a command has the same input, output, terminal, signals and status."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.support import jobs
from tests.support.tools import STALLWATCH, wait_for


def both_ways(tmp_path, command, **how):
    how = {"env": jobs.job_environment(tmp_path), "capture_output": True, "timeout": 120, **how}
    return [subprocess.run([*run, *command], **how) for run in ([], [STALLWATCH, "run", "--"])]


def without_ours(stderr):
    return [line for line in stderr.splitlines() if not line.startswith(b"stallwatch: ")]


@pytest.mark.parametrize(
    "script",
    [
        "import sys; sys.stdout.buffer.write(sys.stdin.buffer.read()[::-1]); sys.exit(3)",
        "def f(): raise KeyError('x')\nf()",
        "import sys; sys.exit('a message')",
        "import os; os.kill(os.getpid(), 15)",
        "import os, sys; print(sys.path, sys.argv, os.umask(0), os.get_blocking(1))",
        "import signal as s; print(s.pthread_sigmask(0, []), [*map(s.getsignal, range(1, 32))])",
        "import os\ntry: os.wait()\nexcept ChildProcessError: print('no children')",
    ],
)
def test_a_script_behaves_the_same(script, tmp_path):
    plain, watched = both_ways(tmp_path, [sys.executable, "-c", script], input=b"\xff\0in\r\n")
    assert (watched.returncode, watched.stdout) == (plain.returncode, plain.stdout)
    assert without_ours(watched.stderr) == plain.stderr.splitlines()


def test_inherited_descriptors_and_no_others_reach_the_command(tmp_path):
    with open(tmp_path / "extra", "w") as extra:
        plain, watched = both_ways(tmp_path, ["ls", "/proc/self/fd"], pass_fds=[extra.fileno()])
    assert watched.stdout == plain.stdout


def test_the_jobs_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = True\n")
    script = "import sitecustomize; print(sitecustomize.MINE)"
    environment = jobs.job_environment(tmp_path, PYTHONPATH=tmp_path)
    _, watched = both_ways(tmp_path, [sys.executable, "-c", script], env=environment)
    assert watched.stdout == b"True\n"


def test_the_command_keeps_the_terminal(tmp_path):
    script = (
        "import os; print([*map(os.isatty, range(3))], os.tcgetpgrp(0) == os.getpgrp(), input())"
    )
    keyboard, terminal = pty.openpty()
    command = ["setsid", "--wait", "--ctty", STALLWATCH, "run", "--", sys.executable, "-c", script]
    with subprocess.Popen(
        command,
        env=jobs.job_environment(tmp_path),
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
    ) as process:
        os.write(keyboard, b"typed\n")
    assert process.returncode == 0
    assert b"[True, True, True] True typed" in os.read(keyboard, 65536)
    os.close(keyboard)
    os.close(terminal)


COUNTS_SIGNALS = """
import json, signal
wanted = {signal.SIGINT, signal.SIGUSR1, signal.SIGTERM, signal.SIGRTMIN}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready")
while (number := signal.sigwait(wanted)) != signal.SIGTERM:
    print(json.dumps({"got": number}))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1, signal.SIGRTMIN])
def test_a_signal_arrives_once_whether_sent_to_run_or_to_the_group(number, tmp_path):
    with jobs.Job(tmp_path, [sys.executable, "-c", COUNTS_SIGNALS]) as job:
        job.await_output("ready")
        job.process.send_signal(number)
        job.await_output("got")
        job.signal_group(number)
        job.await_output("got", 2)
        job.process.terminate()
        assert job.finish() == 0
        assert list(map(json.loads, job.stdout.splitlines()[1:])) == [{"got": number}] * 2


def test_nothing_is_left_behind(tmp_path):
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    variables = {"PAUSE": 0.5, "TMPDIR": temporary}
    with jobs.start(tmp_path, "healthy.py", ranks=2, args=["steady"], variables=variables) as job:
        assert job.finish() == 0
        wait_for(lambda: not job.processes(), "all processes to end")
        assert job.document()["job"]["state"] == "finished"
        assert not job.shared_folders()
        assert not list(temporary.iterdir())


def test_disabled_it_is_the_command_itself(tmp_path):
    command = ["sh", "-c", 'echo "$$ $STALLWATCH_JOB_ID"']
    with jobs.Job(tmp_path, command, variables={"STALLWATCH_DISABLE": 1}) as job:
        assert job.finish() == 0
        assert (job.stdout, job.stderr) == (f"{job.process.pid} \n", "")


def test_disabled_a_missing_command_gets_one_line(tmp_path):
    with jobs.Job(tmp_path, ["no-such-program"], variables={"STALLWATCH_DISABLE": 1}) as job:
        assert job.finish() == 127
        assert job.stderr == "stallwatch: no-such-program: command not found\n"


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--", "no-such-program"], 127, "no-such-program: command not found"),
        (["--", "/etc/passwd"], 126, "Permission denied"),
        ([], 2, "say what to run"),
        (["--stall-after", "soon", "--", "true"], 2, "--stall-after: "),
        (["--on-stall", "explode", "--", "true"], 2, "--on-stall"),
        (["--imbalance", "much", "--", "true"], 2, "--imbalance: "),
        (["--webhook", "hooks.test/secret", "--", "true"], 2, "starts with http"),
        (["--webhook-file", "/no/such", "--", "true"], 2, "cannot read /no/such"),
        (["--progress", "(", "--", "true"], 2, "no regular expression"),
        (["--save", "/no/such/file", "--", "true"], 2, "cannot write"),
        (["--stall-afte=3", "--", "true"], 2, "Did you mean --stall-after?"),
        (["--tokn=secret", "true"], 2, "no option --tokn"),
        (["--job"], 2, "--job needs a value"),
        (["--max-restarts", "-1", "true"], 2, "not negative"),
        (["--webhook=http://a/secret", "--webhook-file", "b", "true"], 2, "not both"),
        (["--server", "https://127.0.0.1:9", "--ca-file", "/no/such", "true"], 2, "--ca-file: "),
        (["--server", "ftp://", "--", "true"], 2, "http"),
    ],
)
def test_a_mistake_gets_one_clear_line(words, status, message, tmp_path):
    environment = jobs.job_environment(tmp_path)
    done = subprocess.run([STALLWATCH, "run", *words], env=environment, capture_output=True)
    (line,) = done.stderr.decode().splitlines()
    assert done.returncode == status
    assert message in line
    assert "secret" not in line


def test_a_flag_beats_its_variable_and_the_command_keeps_its_own_options(tmp_path):
    environment = jobs.job_environment(tmp_path, STALLWATCH_JOB="old", STALLWATCH_GRACE=4)
    command = ["sh", "-c", 'echo $STALLWATCH_JOB $STALLWATCH_GRACE "$@"', "sh", "--help", "--"]
    shown = subprocess.check_output([STALLWATCH, "run", "--job=a=b", *command], env=environment)
    assert shown == b"a=b 4 --help --\n"


def test_nothing_slow_to_load_is_imported_before_the_command_starts():
    slow = {"pydantic", "typer", "httpx2", "fastapi"}
    modules = "stallwatch_cli.app, stallwatch_cli.commands.run, stallwatch_cli.running.central"
    script = f"import sys, {modules}, stallwatch_agent.sidecar.loop; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert slow.isdisjoint(loaded)


def test_on_another_system_the_command_says_so():
    script = "import sys; sys.platform = 'darwin'; import stallwatch_cli; stallwatch_cli.main()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("stallwatch runs on Linux only")
