"""The same faults under Horovod's stall inspector, PyTorch's Flight Recorder and stallwatch.

Horovod runs with its defaults. PyTorch's timeout, 30 minutes by default, is cut to 15 s.
"""

import pickle
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stallwatch_server.text.words import format_ranges
from tests.benchmarks.playing import last_call, play
from tests.scenarios.scenario import catalog
from tests.support import jobs
from tests.support.tools import program

_FAULTS = (
    "fewer_batches_then_barrier",
    "collective_on_one_rank",
    "majority_skips_a_collective",
    "waits_for_a_lock",
    "all_wait_for_a_lock",
)
_RANKS, _CULPRIT = 4, 2
_HOROVOD_AWAITED_S = 260
"""It looks once a minute, and a cached tensor must first be old enough to leave the cache."""
_TORCH_TIMEOUT_S = 15
# On gloo the recorder writes nothing by itself.
_DUMPS_AND_RUNS = f"""
import os, runpy, sys, threading, torch, torch.distributed as dist

def dump():
    with open(os.path.join(os.environ["OUT"], "trace", "rank_" + os.environ["RANK"]), "wb") as file:
        file.write(torch._C._distributed_c10d._dump_fr_trace())

def init(*arguments, real=dist.init_process_group, **options):
    real(*arguments, **options)
    threading.Timer({_TORCH_TIMEOUT_S - 5}, dump).start()

dist.init_process_group = init
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def unwatched(folder, scenario, draw, *wrapper):
    launch = jobs.launcher(draw.framework, draw.ranks)
    variables = {"FRAMEWORK": draw.framework, "CULPRIT": draw.culprit, "NOTE_TIMES": 1}
    variables |= {"TORCH_TIMEOUT": _TORCH_TIMEOUT_S, **launch.variables}
    command = [*launch.command, *wrapper, jobs.JOBS / scenario.script, *scenario.args]
    return jobs.Job(folder, command, None, variables)


def stall_inspector(folder, scenario, draw):
    with unwatched(folder, scenario, draw) as job:
        job.wait_for(lambda: last_call(folder), "its first call")
        while time.monotonic() - last_call(folder) < _HOROVOD_AWAITED_S:
            time.sleep(0.2)
            if missing := re.findall(r"^(\d+)!?: \[", job.stderr, re.MULTILINE):
                return sorted(set(map(int, missing))), time.monotonic() - last_call(folder)
    return [], None


def flight_recorder(folder, scenario, draw):
    traces = folder / "trace"
    traces.mkdir()
    (folder / "dumps.py").write_text(_DUMPS_AND_RUNS)
    with unwatched(folder, scenario, draw, "dumps.py") as job:
        job.wait_for(lambda: last_call(folder), "its first call")
        while job.process.poll() is None:
            if time.monotonic() - last_call(folder) > 4 * _TORCH_TIMEOUT_S:
                return [], None  # No timeout, so nobody would have looked.
            time.sleep(0.2)
        after_s = time.monotonic() - last_call(folder)
    for path in traces.iterdir():
        # The analyzer cannot read the empty name that gloo gives its group.
        trace = pickle.loads(path.read_bytes())
        trace["pg_config"] = {
            name or "0": {**group, "name": name or "0"}
            for name, group in trace["pg_config"].items()
        }
        path.write_bytes(pickle.dumps(trace))
    command = [program("torchfrtrace"), traces, "--prefix", "rank_"]
    said = subprocess.run(command, capture_output=True, text=True, check=True)
    named = re.findall(
        r"(?:Culprit rank|missing ranks): ?\{?([\d, ]+)", said.stdout + said.stderr, re.I
    )
    return sorted({int(rank) for each in named for rank in re.findall(r"\d+", each)}), after_s


def verdict(peer, scenario, framework):
    draw = scenario.draw(framework, _RANKS, _CULPRIT)
    with tempfile.TemporaryDirectory() as folder:
        ranks, after_s = peer(Path(folder), scenario, draw)
    if after_s is None:
        return "silent"
    mark = "right" if ranks == scenario.blamed(draw) else f"names {format_ranges(ranks) or 'none'}"
    return f"{mark}, {after_s:.0f} s"


def ours(scenario, framework):
    result = play(scenario, scenario.draw(framework, _RANKS, _CULPRIT))
    when = f"{result.proven_after_s:.1f} s" if result.proven_after_s else "at --stall-after"
    return f"{'wrong' if result.error else 'right'}, {when}"


def main():
    faults = [scenario for name in _FAULTS for scenario in catalog() if scenario.name == name]
    with ThreadPoolExecutor(len(faults)) as pool:  # They spend their minutes waiting.
        inspector = list(pool.map(lambda each: verdict(stall_inspector, each, "horovod"), faults))
    recorder = [verdict(flight_recorder, each, "torch") for each in faults]
    row = "{:<29}{:<20}{:<26}{:<20}{}".format
    print(row("fault", "stall inspector", "stallwatch (Horovod)", "Flight Recorder", "stallwatch"))
    for fault, first, second in zip(faults, inspector, recorder, strict=True):
        print(row(fault.name, first, ours(fault, "horovod"), second, ours(fault, "torch")))


if __name__ == "__main__":
    main()
