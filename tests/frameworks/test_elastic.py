"""Horovod's Gloo controller, with a host that goes away."""

import os

from tests.support import jobs
from tests.support.tools import tool_environment


def start(folder):
    programs = tool_environment("horovod-gloo") / "bin"
    # Horovod drops the whole host of a failed worker, so each has a loopback name of its own.
    discovery = folder / "hosts.sh"
    discovery.write_text("#!/bin/sh\nprintf 'localhost:1\\n127.0.0.1:2\\n'\n")
    discovery.chmod(0o755)
    command = [programs / "horovodrun", "-np", "3", "--min-np", "2", "--network-interface", "lo"]
    command += ["--host-discovery-script", discovery, programs / "python"]
    variables = {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    variables["PYTHONHASHSEED"] = "0"  # Horovod ranks the hosts in the order of a set.
    command += ["horovod_elastic.py"]
    return jobs.Job(
        folder, command, ("--stall-after", "120", "--listen", "127.0.0.1"), variables, cwd=jobs.JOBS
    )


def test_a_reset_is_no_fault(tmp_path):
    with start(tmp_path) as job:
        assert job.finish() == 0, job.story()
        assert job.stdout.count("size=2") == 2, job.story()
        assert not job.pages(), job.story()
        assert job.document()["job"]["world_size"] == job.document()["job"]["watched"] == 2
