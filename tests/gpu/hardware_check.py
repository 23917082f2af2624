"""One job that shows the plugin, RAS and NVML at work: a kernel hangs on one of its two ranks."""

import contextlib
import json
import math

from tests.support import jobs
from tests.support.hardware import WITH_PLUGIN, Gpus, Ras


def latest_report(job):
    path = job.folder / "reports.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return json.loads(lines[-1])[-1] if lines else {}


def check(folder, framework, ends_by=math.inf):
    """Its reports are left in ``reports.jsonl``."""
    variables = {"CULPRIT": 1, "STALLWATCH_RECORD": folder / "reports.jsonl"}
    options = *WITH_PLUGIN, "--stall-after", "2"
    with contextlib.ExitStack() as stack:
        if framework in jobs.SIMULATED_GPUS:
            gpus = Gpus(folder, count=2)
            variables |= gpus.variables | {
                "NCCL_RAS_ADDR": stack.enter_context(Ras(gpus.pids)).address
            }
        arguments = "on_a_gpu.py", framework, 2, ["kernel_hangs", "item"]
        job = stack.enter_context(jobs.start(folder, *arguments, options, variables))
        job.ends_by = ends_by
        page = job.page()
        assert (page["kind"], page["ranks"]) == ("gpu_fault", [1]), job.story()
        assert page["summary"].startswith("GPU "), f"no GPU is tied to the rank\n{job.story()}"

        def has_every_source():
            evidence = latest_report(job).get("evidence", {})
            gpus = evidence.get("gpus", {}).get("gpus", [])
            is_read = sum(len(gpu["pids"]) for gpu in gpus if gpu.get("celsius")) == 2
            return is_read and evidence.get("ras", {}).get("ras") == []

        job.wait_for(has_every_source, "the word of NVML and of RAS")
