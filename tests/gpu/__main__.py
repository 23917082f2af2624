"""Plays the scenarios on a GPU that all ranks share, and packs what they record as fixtures."""

import argparse
import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.gpu import hardware_check, states
from tests.gpu.scenarios import ON_A_REAL_GPU
from tests.replay import recordings
from tests.support.tools import ROOT

FRAMEWORKS = {"nccl": "torch-nccl", "simulated": "torch-simulated"}
LONGEST_S = 100


class Run:
    def __init__(self, framework, folder, seconds):
        self.framework, self.folder = framework, folder
        self._until = time.monotonic() + seconds

    def save(self, path, content):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_bytes(content)

    def record_states(self):
        with tempfile.TemporaryDirectory() as folder:
            try:
                found = states.record(Path(folder), self.framework, LONGEST_S)
            except (AssertionError, pytest.fail.Exception) as error:
                return self._failed("the recorder's states", error)
        version = ".".join(found["torch"].split(".")[:2])
        path = states.FOLDER.relative_to(ROOT) / f"flight_recorder-{version}.json"
        self.save(path, json.dumps(found, indent=1).encode())
        return True

    def check_hardware(self):
        name = "the plugin, RAS and NVML"
        with tempfile.TemporaryDirectory() as folder:
            try:
                hardware_check.check(Path(folder), self.framework, time.monotonic() + LONGEST_S)
            except (AssertionError, pytest.fail.Exception) as error:
                return self._failed(name, error)
            finally:
                reports = recordings.packed(SimpleNamespace(folder=Path(folder)))
                self.save("build/hardware.jsonl.xz", reports)
        print(f"passed {name}", flush=True)
        return True

    def play(self, scenario):
        name, left_s = f"{scenario.name}-{self.framework}", self._until - time.monotonic()
        if left_s < LONGEST_S / 4:
            print(f"no time left for {name}", flush=True)
            return False
        draw = scenario.draw(self.framework, min(size for size in scenario.sizes if size > 1))
        with tempfile.TemporaryDirectory() as folder, scenario.start(Path(folder), draw) as job:
            job.ends_by = time.monotonic() + min(left_s, LONGEST_S)
            try:
                scenario.judge(job, draw)
            except (AssertionError, pytest.fail.Exception) as error:
                self.save(f"failed/{name}.jsonl.xz", recordings.packed(job))
                return self._failed(name, error)
            path = recordings.FOLDER.relative_to(ROOT) / f"{name}.jsonl.xz"
            self.save(path, recordings.packed(job))
        print(f"passed {name}", flush=True)
        return True

    def _failed(self, name, error):
        self.save(f"failed/{name}.txt", str(error).encode())
        print(f"FAILED {name}: {str(error)[-300:]}", flush=True)
        return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path, help="unpack it in the project's root")
    parser.add_argument("--device", choices=FRAMEWORKS, default="nccl")
    parser.add_argument("--only", default="", help="a regular expression for scenarios' names")
    parser.add_argument("--at-once", type=int, default=max(os.cpu_count() // 2, 3))
    parser.add_argument("--seconds", type=float, default=520, help="after which it stops and packs")
    options = parser.parse_args()
    if options.device == "nccl" and not shutil.which("nvidia-smi"):
        sys.exit("There is no NVIDIA GPU here. To rehearse, use DEVICE=simulated.")
    chosen = [each for each in ON_A_REAL_GPU if re.search(options.only, each.name)]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.at_once) as pool:
        run = Run(FRAMEWORKS[options.device], Path(folder), options.seconds)
        tasks = [pool.submit(run.record_states), pool.submit(run.check_hardware)]
        tasks += [pool.submit(run.play, each) for each in chosen]
        try:
            results = [task.result() for task in tasks]
        finally:
            pool.shutdown()
            options.archive.parent.mkdir(parents=True, exist_ok=True)
            with tarfile.open(options.archive, "w") as archive:
                for path in sorted(Path(folder).rglob("*.*")):
                    archive.add(path, path.relative_to(folder))
    print(f"{sum(results)} of {len(results)} passed. The fixtures are in {options.archive}.")
    sys.exit(not all(results))


main()
