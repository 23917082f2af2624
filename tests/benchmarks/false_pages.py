"""Healthy real jobs, drawn from the scenarios, on an overloaded machine. Target: no page."""

import argparse
import itertools
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

from tests.benchmarks.playing import play, random_draw, spinning
from tests.scenarios.scenario import catalog


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=0, help="each runs at least once")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--at-once", type=int, default=2)
    parser.add_argument("--spinners", type=int, default=os.cpu_count())
    arguments = parser.parse_args()

    chance = random.Random(arguments.seed)
    healthy = [each for each in catalog() if not each.kind or each.severity == "notice"]
    chance.shuffle(healthy)
    began, turns, results = time.monotonic(), itertools.count(), []

    def keep_playing(_):
        for turn in turns:
            if turn >= len(healthy) and time.monotonic() - began > arguments.minutes * 60:
                return
            scenario = healthy[turn % len(healthy)]
            results.append(play(scenario, random_draw(scenario, chance)))

    with spinning(arguments.spinners), ThreadPoolExecutor(arguments.at_once) as pool:
        list(pool.map(keep_playing, range(arguments.at_once)))
    paged = [result for result in results if result.has_paged]
    print(
        f"{len(results)} runs of {len(healthy)} healthy scenarios in "
        f"{(time.monotonic() - began) / 60:.0f} min, at a load of {os.getloadavg()[2]:.0f} "
        f"on {os.cpu_count()} cores: {len(paged)} paged"
    )
    for result in results:
        if result.error:
            print(f"{'paged' if result.has_paged else 'not as expected'}: {result}")


if __name__ == "__main__":
    main()
