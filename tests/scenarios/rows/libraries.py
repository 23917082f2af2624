"""Whole training scripts in the libraries that people use, with the faults that they make."""

import os
from functools import partial

from tests.scenarios.scenario import Scenario, everyone, the_others
from tests.support.jobs import LIBRARY
from tests.support.tools import TOOLS

WITH_DEEPSPEED = {"PYTHONPATH": f"{LIBRARY}{os.pathsep}{TOOLS / 'deepspeed/site-packages'}"}
DATA_WAS_LEFT = r"\A(?![\s\S]*ran out of)"
"""Matches a text that does not blame the data."""
NO_SWITCH = r"\A(?![\s\S]*may have been led)"


def row(library, function, *mentions, script=None, args=(), framework="torch", **answer):
    """The script is ``with_LIBRARY.py``. A fault is a mismatch unless its row says otherwise."""
    kind = None if function == "healthy" else "collective_mismatch"
    rank_0 = {"fixed_culprit": 0} if function.endswith("on_rank_0") else {}
    return Scenario(
        f"{library}_{function}",
        f"with_{script or library}.py",
        (function, *args),
        frameworks=(framework,),
        mentions=mentions,
        **{"kind": kind, "sizes": (2, 3, 4), "in_ci": False, **rank_0, **answer},
    )


trainer = partial(row, "transformers")
accelerate = partial(row, "accelerate")
lightning = partial(row, "lightning")
old_lightning = partial(row, "pytorch_lightning", script="lightning", args=("pytorch_lightning",))
fabric = partial(row, "fabric")
ddp = partial(row, "ddp")
fsdp1 = partial(row, "fsdp1", script="fsdp", args=("1",))
fsdp2 = partial(row, "fsdp2", script="fsdp", args=("2",))
zero2 = partial(row, "zero2", script="deepspeed", args=("2",), variables=WITH_DEEPSPEED)
zero3 = partial(row, "zero3", script="deepspeed", args=("3",), variables=WITH_DEEPSPEED)
horovod = partial(row, "horovod", framework="horovod")
mpi4py = partial(row, "mpi4py", framework="mpi4py")

SCENARIOS = [
    trainer("healthy"),
    trainer("evaluates_on_rank_0", r"trainer\.evaluate\(\) on every rank", line="evaluate"),
    trainer(
        "stops_on_one_rank",
        "leaving the training loop",
        "should_training_stop",
        DATA_WAS_LEFT,
        line="stop",
        in_ci=True,
    ),
    trainer("decides_to_stop_on_rank_0", "have every rank run", line="decide"),
    trainer("saves_on_rank_0", "saving a checkpoint", "should_save", line="save"),
    trainer(
        "predicts_in_a_callback",
        r"trainer\.predict\(\) on every rank",
        line="predict",
        fixed_culprit=0,
    ),
    trainer("filters_its_own_rows", "give Trainer the whole data set", kind="uneven_batches"),
    accelerate("healthy"),
    accelerate(
        "evaluates_by_its_progress_bar",
        "on every rank",
        "agree on it",
        line="evaluate",
        fixed_culprit=0,
    ),
    accelerate("stops_on_one_rank", "set_trigger", DATA_WAS_LEFT, line="stop"),
    accelerate(
        "waits_under_a_guard", r"wait_for_everyone\(\) on every rank", line="wait", fixed_culprit=0
    ),
    accelerate("peeks_at_a_batch", "prepared loader on every rank", line="peek", fixed_culprit=0),
    accelerate("skips_a_batch", "set_trigger", DATA_WAS_LEFT, kind="step_drift"),
    accelerate("streams_its_own_files", r"accelerator\.prepare", kind="uneven_batches"),
    lightning("healthy"),
    lightning("saves_on_rank_0", r"save_checkpoint\(\) on every rank", line="save", in_ci=True),
    lightning("logs_on_rank_0", "rank_zero_only=True", line="log"),
    lightning("logs_an_epoch_metric_on_one_rank", "log the same keys"),
    lightning("computes_a_metric_on_rank_0", r"compute\(\) on every rank", line="compute"),
    lightning("stops_on_one_rank", "reduce_boolean_decision", DATA_WAS_LEFT),
    lightning("validates_on_rank_0", r"trainer\.validate\(\) on every rank", line="validate"),
    lightning("streams_its_own_files", "limit_train_batches", kind="uneven_batches"),
    old_lightning("saves_on_rank_0", r"save_checkpoint\(\) on every rank", line="save"),
    fabric("healthy"),
    fabric("saves_on_rank_0", r"fabric\.save\(\) on every rank", line="save"),
    ddp("healthy"),
    ddp("computes_a_metric_on_rank_0", r"compute\(\) on every rank", line="compute"),
    ddp("accumulates_on_one_rank", r"no_sync\(\) if toy", line="no_sync"),
    ddp("leaves_a_module_unused", "find_unused_parameters", NO_SWITCH, line="unused"),
    ddp("skips_backward", "skip", DATA_WAS_LEFT, line="backward"),
    ddp("runs_out_of_patience", "leaves the loop if", DATA_WAS_LEFT, line="stop"),
    ddp("consolidates_on_rank_0", r"consolidate_state_dict\(\) on every rank", line="consolidate"),
    ddp(
        "members_alone_make_a_group",
        "members or not",
        line="group",
        blamed=the_others,
        sizes=(3, 4),
    ),
    fsdp1("healthy"),
    fsdp1("gets_the_state_on_rank_0", r"state_dict\(\) on every rank", line="state"),
    fsdp1("evaluates_on_rank_0", "each sharded module on every rank", line="evaluate"),
    fsdp2("healthy", in_ci=True),
    fsdp2("saves_on_rank_0", r"dcp\.save\(\) on every rank", line="save"),
    fsdp2("prints_a_norm_on_rank_0", r"full_tensor\(\) on every rank", line="norm"),
    fsdp2("drops_a_layer", "a pass is missing", "each sharded module on every", line="drop"),
    fsdp2("skips_a_module", "each sharded module on every rank", "use_expert:"),
    fsdp2(
        "saves_in_the_background_on_the_same_group",
        "async_save a group of its own",
        blamed=lambda draw: [0] if draw.ranks > 2 else [0, 1],
    ),
    zero2("healthy"),
    zero2("saves_on_rank_0", r"save_checkpoint\(\) on every rank", line="save"),
    zero2("skips_backward", r"engine\.backward\(\)", DATA_WAS_LEFT, line="backward"),
    zero3("healthy"),
    zero3("evaluates_on_rank_0", "run the engine on every rank", line="evaluate"),
    zero3("gathers_parameters_on_rank_0", r"GatheredParameters\(\) on every rank", line="gather"),
    zero3("skips_a_module", "set_z3_leaf_modules", "use_expert:"),
    horovod("healthy"),
    horovod("evaluates_on_rank_0", "on every rank", line="evaluate"),
    horovod("restores_on_rank_0", r"broadcast_parameters\(\) on every rank", line="restore"),
    horovod("broadcasts_without_a_name", "same name=", line="object", blamed=everyone, sizes=(2,)),
    horovod("stops_on_one_rank", r"hvd\.allreduce\(flag", DATA_WAS_LEFT, line="stop"),
    mpi4py("healthy"),
    mpi4py("saves_its_own_best", "on every rank", line="save"),
    mpi4py("waits_under_a_guard", "on every rank", line="wait", fixed_culprit=0, in_ci=True),
    mpi4py("stops_on_one_rank", r"MPI\.LOR", DATA_WAS_LEFT, line="stop"),
]
