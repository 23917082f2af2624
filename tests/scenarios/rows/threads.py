"""Errors that are raised away from the main thread."""

from functools import partial

from tests.scenarios.scenario import Scenario

raising = partial(
    Scenario, script="threads.py", frameworks=("torch",), line="label", sizes=(2, 3, 4)
)

SCENARIOS = [
    raising(
        "worker_raises",
        args=("worker",),
        kind="rank_failed",
        mentions=("raised KeyError in DataLoader worker 0: 'dog'",),
    ),
    raising(
        "prefetch_thread_dies",
        args=("prefetch",),
        kind="input_stall",
        mentions=("raised KeyError in thread \"prefetch\": 'dog'", "Shortly before"),
    ),
    raising(
        "pooled_loop_raises",
        args=("pool",),
        kind="collective_mismatch",
        mentions=("raised KeyError in thread", r"future's result\(\)"),
    ),
    raising(
        "training_thread_dies",
        args=("loop",),
        kind="rank_failed",
        mentions=("raised KeyError in thread \"training\": 'dog'",),
    ),
]
