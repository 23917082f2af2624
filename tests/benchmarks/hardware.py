"""Hardware faults, on stand-ins. Targets: an Xid pages in 5 s, and a frozen GPU within 15 s of
being unusual; the plugin takes 200 ns an event; the sidecar takes 1% of a core with 8 GPUs.
"""

import os
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stallwatch._node import folder_name
from stallwatch_agent.nccl.setup import PLUGIN
from stallwatch_server.diagnosis.policy.durations import NOTICE_S
from tests.gpu.hardware_check import latest_report
from tests.support import jobs
from tests.support.hardware import SOURCES, WITH_PLUGIN, Gpus, Ports, built, under_mpiexec

RUNS = 5
SETTLED_S, MEASURED_S = 5, 30


def seconds_to_the_page(fault):
    """With default thresholds."""
    with tempfile.TemporaryDirectory() as name:
        folder, gpus = Path(name), Gpus(Path(name))
        variables = gpus.variables | {"HOLD": 1, "STALLWATCH_RECORD": folder / "reports.jsonl"}
        with jobs.Job(folder, under_mpiexec("freezes"), WITH_PLUGIN, variables) as job:

            def tied():
                return latest_report(job).get("evidence", {}).get("gpus", {}).get("gpus", [])

            job.wait_for(lambda: len(tied()) == 3, "the GPUs")
            began = time.time()
            fault(gpus)
            (folder / "fault").touch()
            assert job.page()["kind"] == "gpu_fault", job.story()
            return time.time() - began


def time_pages():
    faults = {
        "a fatal Xid": lambda gpus: gpus.xid(1, 79),
        "a frozen GPU": lambda gpus: gpus.set(1, hang=1),
    }
    for what, fault in faults.items():
        with ThreadPoolExecutor(RUNS) as pool:
            times = list(pool.map(seconds_to_the_page, [fault] * RUNS))
        print(f"{what} pages after {statistics.median(times):.1f} s (slowest {max(times):.1f} s)")
    print(f"a pause is unusual after {NOTICE_S:g} s")


def time_the_plugin():
    driver = built(SOURCES / "nccl_stress.c", "nccl_stress", "-O2")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as root:
        variables = {"STALLWATCH_JOB_ID": "job", "STALLWATCH_SHM_DIR": root}
        Path(root, folder_name(variables, os.getuid())).mkdir(0o700)
        variables["NCCL_PROFILER_PLUGIN"] = str(PLUGIN)
        runs = [
            subprocess.check_output([driver, "0", "500000"], env=variables) for _ in range(RUNS)
        ]
    event_ns, operation_ns = map(
        statistics.median, zip(*(map(float, r.split()) for r in runs), strict=True)
    )
    print(f"the plugin takes {event_ns:.0f} ns an event, {operation_ns:.0f} ns an operation")


def watchers_share(has_hardware):
    with tempfile.TemporaryDirectory() as name:
        folder, gpus = Path(name), Gpus(Path(name), count=8)
        for index in range(8):
            gpus.set(index, **{f"link_{link}": 1 for link in range(18)})
        variables = {"HOLD": 1} | (gpus.variables if has_hardware else {})
        prefix = Ports(folder).prefix() if has_hardware else []
        command = [*prefix, jobs.STALLWATCH, "run", *WITH_PLUGIN, "--", *under_mpiexec("none", 8)]
        with jobs.Job(folder, command, None, variables) as job:
            job.await_output("watching 8 of 8")
            time.sleep(SETTLED_S)
            sidecars = [p for p in job.processes_running("agent.sidecar") if "-m" in p.cmdline()]
            watchers = [*sidecars, *job.processes_running("stallwatch_agent.nvml")]
            before = [sum(each.cpu_times()[:2]) for each in watchers]
            time.sleep(MEASURED_S)
            return [
                f"{(sum(each.cpu_times()[:2]) - at) / MEASURED_S:.2%} of a core, "
                f"{each.memory_info().rss / 1e6:.0f} MB"
                for each, at in zip(watchers, before, strict=True)
            ]


def main():
    time_the_plugin()
    time_pages()
    with ThreadPoolExecutor(2) as pool:
        (plain,), (sidecar, helper) = pool.map(watchers_share, [False, True])
    print(f"the sidecar of 8 ranks: {plain}\nwith 8 GPUs: {sidecar}; its helper: {helper}")


if __name__ == "__main__":
    main()
