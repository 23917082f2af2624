"""The job may run on a Python that is too old for the rest of stallwatch."""

import os
import subprocess

from tests.support import jobs
from tests.support.tools import ROOT, tool_environment


def test_the_probes_tests_pass():
    python = tool_environment("py38") / "bin/python"
    command = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/probe"]
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT / "agent")}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_job_with_nothing_installed_is_diagnosed(tmp_path):
    folder = tool_environment("py38") / "bin"
    script = ROOT / "server/stallwatch_cli/demo_job.py"
    with jobs.Job(tmp_path, [folder / "mpiexec", "-n", "3", folder / "python", script]) as job:
        page = job.page()
    assert (page["kind"], page["ranks"]) == ("uneven_batches", [2])


def test_the_command_says_what_it_needs():
    python = tool_environment("py38") / "bin/python"
    script = "import stallwatch_cli; stallwatch_cli.main()"
    done = subprocess.run([python, "-c", script], cwd=ROOT / "server", capture_output=True)
    assert done.stderr.startswith(b"The stallwatch command needs Python 3.11")
