"""What can happen only under Horovod's optimizers, TensorFlow's graphs, DDP or FSDP."""

from functools import partial

from tests.scenarios.scenario import Scenario

THREE_OR_MORE = (3, 4, 5, 6, 8)
MISMATCH = {"kind": "collective_mismatch", "sizes": THREE_OR_MORE}


def until_proven(job, draw):
    """A prediction may page first, from the loader alone."""

    def proven():
        return [each for each in job.incidents() if each["certainty"] == "proven"]

    (incident,) = job.wait_for(proven, "a proof")
    assert (incident["kind"], incident["ranks"]) == ("uneven_batches", [draw.culprit]), job.story()


UNEVEN = {"kind": "uneven_batches", "act": until_proven}


def in_script(script, frameworks, name, *functions, **answer):
    return Scenario(
        name, script, functions, frameworks=frameworks, **{"sizes": (2, 3, 4), **answer}
    )


tensorflow = partial(in_script, "horovod_tensorflow.py", ("horovod",))
ddp = partial(in_script, "torch_ddp.py", ("torch",))
horovod = partial(in_script, "horovod_optimizer.py", ("horovod", "horovod-gloo"))
gloo_first = partial(in_script, "horovod_optimizer.py", ("horovod-gloo", "horovod"))

SCENARIOS = [
    tensorflow("athena_with_uneven_batches", "tape_with_fewer_batches", **UNEVEN),
    tensorflow("keras_with_uneven_batches", "keras_with_fewer_batches", **UNEVEN),
    tensorflow("graphs_differ", "step_with_an_expert", in_ci=False, **MISMATCH),
    tensorflow("graph_is_entered_late", "long_steps_that_one_rank_enters_late", in_ci=False),
    ddp("ddp_with_uneven_batches", "fewer_batches", **UNEVEN),
    horovod("module_is_frozen_on_one_rank", "frozen_on_one_rank", mentions=("expert",), **MISMATCH),
    ddp("ddp_evaluates_on_one_rank", "evaluates_through_the_wrapper", line="evaluate", **MISMATCH),
    ddp(
        "backward_is_skipped",
        "skips_backward",
        line="backward",
        mentions=("in backward",),
        **MISMATCH,
    ),
    ddp("group_is_made_by_one_rank", "makes_a_group_alone", line="group", **MISMATCH),
    ddp("fsdp_layer_is_skipped", "skips_a_sharded_layer", **MISMATCH),
    ddp("ddp_join_no_sync_and_handles", "uneven_but_joined", "handles_in_opposite_orders"),
    gloo_first("grouped_gradients_with_uneven_batches", "fewer_batches", **UNEVEN),
    horovod("some_gradients_are_never_submitted", "branch", mentions=("expert",), **MISMATCH),
    horovod(
        "unnamed_after_a_process_set",
        "unnamed_after_a_process_set",
        mentions=("pass name=",),
        **MISMATCH,
    ),
    horovod("optimizer_makes_up_gradients", "each_skips_another_module", in_ci=False),
    horovod("horovod_join_and_accumulation", "uneven_but_joined"),
]
