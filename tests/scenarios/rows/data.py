"""Faults of the data that show before any hang, each with its healthy twin."""

from functools import partial

from tests.scenarios.scenario import Scenario, everyone

tracked = partial(Scenario, script="data.py")
predicted = partial(tracked, kind="uneven_batches", certainty="predicted")
loaded = partial(
    Scenario, script="data_loader.py", frameworks=("torch", "horovod"), sizes=(2, 3, 4)
)
duplicated = partial(loaded, kind="duplicate_data", severity="notice", blamed=everyone, line="loop")
in_tensorflow = partial(
    predicted, script="data_tensorflow.py", frameworks=("horovod",), sizes=(2, 3, 4)
)


def shows_nothing(job, draw):
    """Not even a notice about its data."""
    job.finish()
    kinds = {incident["kind"] for incident in job.incidents()}
    assert not kinds & {"duplicate_data", "uneven_batches", "step_drift"}, job.story()


clean = partial(loaded, act=shows_nothing)

SCENARIOS = [
    predicted("lengths_differ", args=("lengths_differ",), line="lengths", mentions=("in about",)),
    tracked("lengths_differ_but_the_loop_is_capped", args=("capped",)),
    predicted("stream_rolls_over", args=("stream_rolls_over",), line="stream"),
    tracked(
        "streams_cycle_for_a_number_of_steps",
        args=("cycles_until_its_steps_are_done",),
        in_ci=False,
    ),
    loaded(
        "loader_lengths_differ",
        args=("uneven",),
        kind="uneven_batches",
        certainty="predicted",
        line="loop",
        mentions=("5,000", r"[jJ]oin\("),
    ),
    clean("uneven_loaders_with_horovod_join", args=("join",), frameworks=("horovod",)),
    clean("uneven_loaders_with_ddp_join", args=("join",), frameworks=("torch",)),
    in_tensorflow("keras_lengths_differ", args=("fit",), line="fit", mentions=("steps_per_epoch",)),
    in_tensorflow("tf_data_lengths_differ", args=("loop",), line="loop", in_ci=False),
    tracked("skips_a_batch", args=("skips_a_batch",), kind="step_drift", line="drift"),
    tracked("all_skip_a_batch", args=("all_skip_a_batch",), act=shows_nothing, in_ci=False),
    tracked(
        "more_tokens",
        args=("more_tokens",),
        kind="imbalanced_shards",
        line="tokens",
        mentions=("more tokens", r"wastes \d+%"),
    ),
    tracked("batch_sizes_vary", args=("sizes_vary",), variables={"PAUSE": "18"}, in_ci=False),
    tracked(
        "slow_machine",
        args=("slow_machine",),
        kind="straggler",
        line="machine",
        mentions=("slow machine",),
        in_ci=False,
    ),
    tracked(
        "slow_input",
        args=("slow_input",),
        kind="straggler",
        severity="notice",
        line="input",
        mentions=("slow input",),
        options=("--straggler-cost", "90%"),
        variables={"PAUSE": "19"},
    ),
    duplicated("no_distributed_sampler", args=("no_sampler",), mentions=("same samples",)),
    duplicated("no_set_epoch", args=("no_set_epoch",), mentions=("set_epoch",)),
    clean("distributed_sampler_with_padding", args=("sampler",)),
]
