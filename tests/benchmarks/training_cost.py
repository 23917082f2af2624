"""What stallwatch adds to a 100 ms training step of a model with 60 gradient tensors.

The same job runs twice at once, with and without ``stallwatch run``, and the two take turns step
by step. Each step is filled up to 100 ms with arithmetic that is not timed, since its noise would
hide the answer. Two starts of one job differ a little in speed, so both are started several times.
Name frameworks as arguments to measure only those.
"""

import contextlib
import random
import socket
import statistics
import sys
import tempfile
from pathlib import Path

from tests.support import jobs

SCRIPT = Path(__file__).parent / "jobs/training_step.py"
LAUNCHERS = {
    "mpi4py": "mpi4py",
    "horovod.torch": "horovod",
    "horovod.tensorflow": "horovod",
    "DDP": "torch",
}
RANKS, STARTS, PAIRS, STEP_S, LIMIT = 2, 4, 100, 0.1, 0.003


@contextlib.contextmanager
def stepper(framework, watched):
    """Yields a function that has every rank take a step, and returns how long that took."""
    launch = jobs.launcher(LAUNCHERS[framework], RANKS)
    with socket.create_server(("127.0.0.1", 0)) as server, tempfile.TemporaryDirectory() as folder:
        server.settimeout(300)
        variables = {**launch.variables, "PORT": server.getsockname()[1]}
        command = [*launch.command, SCRIPT, framework]
        with jobs.Job(folder, command, () if watched else None, variables) as job:
            ranks = [server.accept()[0].makefile("rw") for _ in range(RANKS)]

            def step(fill_s):
                for rank in ranks:
                    print(fill_s, file=rank, flush=True)
                # The rank that came last did not wait for the other.
                return min([float(rank.readline()) for rank in ranks])

            yield step
            assert "not watched" not in job.stderr, job.stderr
            assert not watched or "stallwatch: watching" in job.stderr, job.stderr


def middle_mean(values):
    """Of the middle half: a step in which something else had the core says nothing."""
    quarter = len(values) // 4
    return statistics.fmean(sorted(values)[quarter : len(values) - quarter])


def differences(framework, chance):
    """The time of the model's own part of a step, and what stallwatch adds in each pair."""
    with stepper(framework, False) as plain, stepper(framework, True) as watched:
        model_s = statistics.median(plain(0) for _ in range(10))
        fill_s, added = max(STEP_S - model_s, 0), []
        for _ in range(PAIRS):
            taken = {job: job(fill_s) for job in chance.sample([plain, watched], 2)}
            added.append(taken[watched] - taken[plain])
    return model_s, added


def measure(framework, chance):
    models_s, starts = zip(*(differences(framework, chance) for _ in range(STARTS)), strict=True)

    def resample():
        drawn = chance.choices(starts, k=STARTS)
        return statistics.fmean(middle_mean(chance.choices(each, k=PAIRS)) for each in drawn)

    resampled = sorted(resample() for _ in range(1000))
    added_s = statistics.fmean(map(middle_mean, starts))
    return statistics.median(models_s), added_s, resampled[25], resampled[-26]


def main():
    print(
        f"{STARTS} starts of {RANKS} ranks, {PAIRS} pairs of steps each; the limit is {LIMIT:.1%}"
    )
    print(f"{'framework':20}{'timed part':>12}{'added':>10}{'of a step':>11}  95% interval")
    for framework in sys.argv[1:] or LAUNCHERS:
        model_s, added_s, low_s, high_s = measure(framework, random.Random(0))
        verdict = "within" if high_s <= LIMIT * STEP_S else "unclear"
        verdict = "OVER" if low_s > LIMIT * STEP_S else verdict
        print(
            f"{framework:20}{model_s * 1e3:9.1f} ms{added_s * 1e6:7.0f} µs{added_s / STEP_S:11.2%}"
            f"  {low_s / STEP_S:.2%} to {high_s / STEP_S:.2%}  {verdict}",
            flush=True,
        )


if __name__ == "__main__":
    main()
