"""Right rank and kind in real runs drawn from the scenarios. Targets: 99%; proven in 3 s (p95)."""

import argparse
import random
import statistics
from concurrent.futures import ThreadPoolExecutor

from tests.benchmarks.playing import play, random_draw
from tests.scenarios.scenario import catalog


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--at-once", type=int, default=2)
    arguments = parser.parse_args()

    chance = random.Random(arguments.seed)
    faults = [scenario for scenario in catalog() if scenario.kind]
    chance.shuffle(faults)
    chosen = [faults[run % len(faults)] for run in range(arguments.runs)]
    draws = [random_draw(scenario, chance) for scenario in chosen]
    with ThreadPoolExecutor(arguments.at_once) as pool:
        results = list(pool.map(play, chosen, draws))

    print(f"{'kind':<22}{'runs':>6}{'right':>7}")
    for kind in [*sorted({scenario.kind for scenario in chosen}), "all"]:
        own = [result for result in results if kind in (result.scenario.kind, "all")]
        print(f"{kind:<22}{len(own):>6}{sum(not result.error for result in own):>7}")
    delays = sorted(r.proven_after_s for r in results if r.proven_after_s is not None)
    if len(delays) > 1:
        print(
            f"proven faults paged after {statistics.median(delays):.1f} s (median), "
            f"{statistics.quantiles(delays, n=20, method='inclusive')[-1]:.1f} s (95th percentile) "
            f"and {delays[-1]:.1f} s (slowest of {len(delays)})"
        )
    for result in results:
        if result.error:
            print(f"wrong: {result}")


if __name__ == "__main__":
    main()
