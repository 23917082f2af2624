"""Pauses, which are judged by their place and by progress, and the framework's own deadline."""

from functools import partial

from tests.scenarios.scenario import Scenario

QUICK = ("--stall-after", "3", "--busy-after", "120")
TORCH = ("torch",)

row = partial(Scenario, script="pausing.py", options=QUICK, sizes=(2, 3, 4))
healthy = partial(row, variables={"PAUSE": "6"})
blocked = partial(row, kind="blocked")
loader = partial(
    row,
    script="spinning_loader.py",
    kind="input_stall",
    frameworks=TORCH,
    mentions=(r"spins in (Clips\.)?__getitem__",),
)
started = partial(healthy, script="starts_its_ranks.py", frameworks=("python",), sizes=(1,))
deadline = partial(
    row,
    args=("requests",),
    kind="slow_phase",
    mentions=("timeout of 12 s", "raise the timeout"),
)


def second_rank(draw):
    return [1]


SCENARIOS = [
    healthy("rollouts_recur", args=("rollout", "rollout")),
    healthy("declared_phase_and_requests", args=("declared", "requests")),
    healthy("progress_bar", args=("progress_bar",)),
    healthy("growing_file_and_commands", args=("results_file", "commands"), in_ci=False),
    blocked("hangs_elsewhere_after_a_rollout", args=("rollout", "hang"), line="hang"),
    blocked(
        "heartbeat_is_no_progress", args=("heartbeat",), line="sleep", mentions=("same lines",)
    ),
    blocked("retrying_is_no_progress", args=("retries",), mentions=("retries without success",)),
    blocked("reporting_thread_is_no_progress", args=("reporter",), line="hang", in_ci=False),
    blocked("loop_in_a_thread_hangs", args=("hang",), line="hang", variables={"IN_A_THREAD": "1"}),
    blocked("step_spins", args=("spin",), line="loop", mentions=("spins in draw_sample",)),
    loader("loader_worker_spins", args=("1",)),
    loader("loader_spins_in_the_rank", args=("0",), in_ci=False),
    started("started_rank_is_slow", args=("child", "slow")),
    started("spawned_rank_is_slow", args=("spawn", "slow"), in_ci=False),
    started(
        "started_rank_hangs",
        args=("child", "stuck"),
        kind="startup_stall",
        blamed=second_rank,
        line="lock",
        in_ci=False,
    ),
    deadline(
        "groups_timeout_nears", frameworks=TORCH, variables={"PAUSE": "99", "TORCH_TIMEOUT": "12"}
    ),
    deadline(
        "horovods_shutdown_nears",
        frameworks=("horovod",),
        variables={
            "PAUSE": "99",
            "HOROVOD_STALL_CHECK_TIME_SECONDS": "6",
            "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "12",
        },
        in_ci=False,
    ),
]
