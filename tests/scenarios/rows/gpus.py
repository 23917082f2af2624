"""What happens only where work is queued on a device."""

from dataclasses import dataclass
from functools import partial

from tests.scenarios.scenario import Scenario, everyone, nobody
from tests.support.jobs import SIMULATED_GPUS

EVERY = tuple(SIMULATED_GPUS)
WITH_A_WATCHDOG = tuple(name for name in EVERY if "blocking" not in name)
RECORDED = tuple(name for name in WITH_A_WATCHDOG if "unrecorded" not in name)
QUICK = ("--stall-after", "2", "--busy-after", "120")
LATE = ("--stall-after", "600")
NOT_THE_NETWORK = r"(?s)\A(?!.*network)"
NOT_WORK = r"(?s)\A(?!.*working, not stuck)"


@dataclass(frozen=True)
class Aborted(Scenario):
    """The page comes before the watchdog ends a rank, and what is said afterwards is judged."""

    def play(self, job, draw):
        assert "is close to" in job.page()["summary"], job.story()
        assert job.finish() != 0
        (incident,) = [each for each in job.incidents() if each["severity"] == "page"]
        return incident


def row(function, waits_at, kind=None, *mentions, made_as=Scenario, **answer):
    defaults = {"frameworks": EVERY, "sizes": (2, 3, 4), "options": QUICK}
    return made_as(
        f"gpu_{answer.pop('name', function)}_{waits_at}",
        "on_a_gpu.py",
        (function, waits_at),
        kind,
        mentions=mentions,
        **defaults | answer,
    )


proven = partial(row, certainty="proven", options=LATE)
mismatch = partial(proven, sizes=(3, 4))
stuck = partial(row, blamed=nobody, frameworks=RECORDED)
healthy = partial(row, variables={"PAUSE": "7"})
TIMING_OUT = {"options": LATE, "variables": {"TORCH_TIMEOUT": "15"}}
aborted = partial(row, made_as=Aborted, frameworks=WITH_A_WATCHDOG, **TIMING_OUT)
horovod = partial(
    Scenario, script="horovod_on_a_gpu.py", frameworks=("horovod",), sizes=(2, 3, 4), options=QUICK
)
EITHER = "transport_stall", "A GPU or the network", "suspect", NOT_WORK

SCENARIOS = [
    *(
        proven("short_shard", place, "uneven_batches", NOT_THE_NETWORK, line="backward")
        for place in ("item", "copy", "nowhere")
    ),
    *(
        proven("extra_all_reduce", place, "collective_mismatch", line="moment", frameworks=gpus)
        for place, gpus in (("item", EVERY), ("nowhere", RECORDED))
    ),
    mismatch("other_size", "copy", "collective_mismatch", "passed 200,000 bytes", line="size"),
    *(
        mismatch("groups_in_opposite_orders", place, "collective_mismatch", line="order")
        for place in ("item", "copy")
    ),
    row(
        "groups_in_opposite_orders",
        "nowhere",
        "collective_mismatch",
        line="order",
        sizes=(3, 4),
        frameworks=RECORDED,
    ),
    proven(
        "batch_lacks_a_send",
        "item",
        "collective_mismatch",
        r"recv from rank \d",
        blamed=lambda draw: [(draw.culprit + 1) % draw.ranks],
        line="batch",
        sizes=(2,),
    ),
    proven("fewer_replays", "item", "uneven_batches", line="replay"),
    proven("raises_before_finally", "item", "rank_failed", "KeyError", "finally", line="error"),
    stuck("kernel_hangs", "item", *EITHER, line="backward"),
    stuck("link_dies", "copy", *EITHER, line="backward"),
    row(
        "kernel_hangs",
        "item",
        "blocked",
        "a GPU or the network",
        NOT_WORK,
        name="kernel_hangs_unrecorded",
        frameworks=("torch-simulated-unrecorded",),
        blamed=everyone,
        line="item",
    ),
    row("kernel_hangs", "copy", "blocked", "one native call", NOT_WORK, line="copy"),
    row("kernel_hangs_before_a_sync", "item", "blocked", "waits for the GPU", line="synchronize"),
    row("sleeps", "nowhere", "blocked", line="sleep"),
    aborted("sleeps", "item", "blocked", "reached .* of 15 s", name="abort", line="sleep"),
    Aborted(
        "wait_raises_at_the_timeout",
        "absent.py",
        ("lock",),
        "blocked",
        frameworks=("torch-simulated-blocking", "torch"),
        line="lock",
        mentions=("reached .* of 15 s", "then raised"),
        **TIMING_OUT,
    ),
    aborted(
        "link_dies",
        "item",
        *EITHER,
        "reached",
        name="abort_on_a_dead_link",
        blamed=nobody,
        frameworks=RECORDED,
    ),
    row("shortens_its_timeout", "item", "blocked", "timeout of 12 s", options=LATE, line="sleep"),
    row("slow_input", "item", "straggler", "slow input", line="input"),
    *(
        healthy("long_queue", place, options=(*QUICK, "--on-stall", "kill"))
        for place in ("item", "copy")
    ),
    Scenario("gpu_join", "torch_ddp.py", ("uneven_but_joined",), frameworks=EVERY, sizes=(2, 3)),
    healthy("queue_drains_slowly", "nowhere", variables={"PAUSE": "14"}, frameworks=RECORDED),
    healthy("handles_in_opposite_orders", "item"),
    healthy("batches_between_collectives", "nowhere"),
    healthy("graph_and_a_long_queue", "item"),
    healthy("train", "item", name="slow_connection", variables={"SIMULATED_CONNECTION_S": "7"}),
    horovod(
        "gpu_hangs_under_horovod",
        args=("hangs",),
        kind="blocked",
        line="synchronize",
        mentions=("waits for the GPU",),
    ),
    horovod("gpu_has_a_long_queue_under_horovod", args=("slow",), variables={"PAUSE": "7"}),
    healthy("only_one_rank_logs", "copy", variables={"PAUSE": "32"}, in_ci=False),
]
