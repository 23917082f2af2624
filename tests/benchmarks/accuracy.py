"""Right rank and kind in real runs drawn from the scenarios. Targets: 99%; proven in 3 s (p95)."""

import argparse
import json
import os
import random
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tests.benchmarks.playing import play, random_draw
from tests.gpu.scenarios import ON_A_REAL_GPU, WITH_A_RECORDER
from tests.scenarios.scenario import catalog


def proven_on_a_device():
    return [
        each if each.name.startswith("gpu_") else replace(each, frameworks=WITH_A_RECORDER)
        for each in ON_A_REAL_GPU
        if each.certainty == "proven"
    ]


def drawn(scenarios, runs, seed):
    chance = random.Random(seed)
    faults = [scenario for scenario in scenarios if scenario.kind]
    chance.shuffle(faults)
    chosen = (faults[run % len(faults)] for run in range(runs))
    return [(scenario, random_draw(scenario, chance)) for scenario in chosen]


def read(log):
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def play_the_rest(plan, log, at_once):
    def play_one(run):
        result = play(*plan[run])
        row = {"run": run, "what": str(result), "kind": result.scenario.kind, "error": result.error}
        row |= {"proven_after_s": result.proven_after_s, "load": os.getloadavg()[0]}
        with log.open("a") as file:
            print(json.dumps(row), file=file)

    done = {row["run"] for row in read(log)}
    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(play_one, [run for run in range(len(plan)) if run not in done]))


def show(rows):
    print(f"{'kind':<22}{'runs':>6}{'right':>7}")
    for kind in [*sorted({row["kind"] for row in rows}), "all"]:
        own = [row for row in rows if kind in (row["kind"], "all")]
        print(f"{kind:<22}{len(own):>6}{sum(not row['error'] for row in own):>7}")
    delays = sorted(row["proven_after_s"] for row in rows if row["proven_after_s"] is not None)
    if len(delays) > 1:
        print(
            f"proven faults paged after {statistics.median(delays):.1f} s (median), "
            f"{statistics.quantiles(delays, n=20, method='inclusive')[-1]:.1f} s (95th percentile) "
            f"and {delays[-1]:.1f} s (slowest of {len(delays)}), "
            f"at a median load of {statistics.median(row['load'] for row in rows):.0f}"
        )
    for row in rows:
        if row["error"]:
            print(f"wrong: {row['what']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--at-once", type=int, default=2)
    parser.add_argument("--log", type=Path, help="keeps each run, and goes on from those it holds")
    parser.add_argument("--simulated-gpu", action="store_true", help="its deadlocks alone")
    arguments = parser.parse_args()
    scenarios = proven_on_a_device() if arguments.simulated_gpu else catalog()
    with tempfile.TemporaryDirectory() as folder:
        log = arguments.log or Path(folder, "log")
        play_the_rest(drawn(scenarios, arguments.runs, arguments.seed), log, arguments.at_once)
        show(read(log))


if __name__ == "__main__":
    main()
