"""Horovod's Gloo controller, with a host that goes away."""

import os
import re

import pytest

from tests.support import jobs
from tests.support.tools import slow, tool_environment


def start(folder, *args, stall_after=120):
    programs = tool_environment("horovod-gloo") / "bin"
    # Horovod drops the whole host of a failed worker, so each has a loopback name of its own.
    discovery = folder / "hosts.sh"
    discovery.write_text("#!/bin/sh\nprintf 'localhost:1\\n127.0.0.1:2\\n'\n")
    discovery.chmod(0o755)
    command = [programs / "horovodrun", "-np", "3", "--min-np", "2", "--network-interface", "lo"]
    command += ["--host-discovery-script", discovery, programs / "python"]
    variables = {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    variables["PYTHONHASHSEED"] = "0"  # Horovod ranks the hosts in the order of a set.
    command += ["horovod_elastic.py", *args]
    options = "--stall-after", stall_after, "--listen", "127.0.0.1"
    return jobs.Job(folder, command, options, variables, cwd=jobs.JOBS)


def test_a_reset_is_no_fault(tmp_path):
    with start(tmp_path) as job:
        assert job.finish() == 0, job.story()
        assert job.stdout.count("size=2") == 2, job.story()
        assert not job.pages(), job.story()
        assert job.document()["job"]["name"] == "horovod_elastic"
        assert job.document()["job"]["world_size"] == job.document()["job"]["watched"] == 2


@slow
@pytest.mark.parametrize(
    ("fault", "kind"), [("leave", "collective_mismatch"), ("block", "blocked")]
)
def test_a_fault_after_a_reset_names_the_rank_by_its_new_number(fault, kind, tmp_path):
    with start(tmp_path, fault, stall_after=30) as job:
        job.await_output("size=2", 2)
        page = job.page()
        assert (page["kind"], page["ranks"], page["waiting"]) == (kind, [1], [0]), job.story()
        pid = re.search(r"size=2 rank=1 pid=(\d+)", job.stdout)[1]
        assert f"size=3 rank=2 pid={pid}" in job.stdout
        assert next(line["pid"] for line in page["evidence"] if line["ranks"] == [1]) == int(pid)
        assert job.events()[0]["job"]["world_size"] == 2
