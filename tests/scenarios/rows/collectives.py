"""Ranks that part ways, fail or keep the others waiting, and their healthy look-alikes."""

import contextlib
import signal
import subprocess
import time
from functools import partial

import psutil

from tests.scenarios.scenario import Scenario, everyone, the_others

HOROVOD_FIRST = ("horovod", "mpi4py", "torch")
TORCH_FIRST = ("torch", "mpi4py", "horovod")
WITH_MESSAGES = ("mpi4py", "torch")
THREE_OR_MORE = (3, 4, 5, 6, 8)

uneven = partial(Scenario, script="uneven.py", kind="uneven_batches", certainty="proven")
mismatch = partial(Scenario, script="mismatch.py", kind="collective_mismatch", sizes=THREE_OR_MORE)
failing = partial(Scenario, script="failing.py", kind="rank_failed", certainty="proven")
healthy = partial(Scenario, script="healthy.py", variables={"PAUSE": "6"})
mpi_healthy = partial(healthy, script="mpi_healthy.py", frameworks=("mpi4py",), sizes=(2, 3, 4))


def when_training(job, draw):
    job.await_output("training", draw.ranks)
    job.await_watching()


def press_ctrl_c(job, draw):
    when_training(job, draw)
    job.signal_group(signal.SIGINT)
    try:
        job.process.wait(15)  # Well past --stall-after.
    except subprocess.TimeoutExpired:
        # A rank inside an MPI call never sees the first one, and mpiexec asks for a second.
        job.signal_group(signal.SIGINT)


def cancel(job, draw):
    """As a scheduler does: every process gets the signal."""
    when_training(job, draw)
    for process in job.processes():
        with contextlib.suppress(psutil.NoSuchProcess):  # Its parent has ended it.
            process.terminate()


def suspend(job, draw):
    when_training(job, draw)
    ranks = job.processes_running("healthy.py")[-draw.ranks :]
    for process in ranks:
        process.suspend()
    job.wait_for(lambda: job.document()["job"]["state"] == "paused", "a pause")
    time.sleep(6)  # The pause must outlast --stall-after.
    for process in ranks:
        process.resume()


def kill_sidecar(job, draw):
    when_training(job, draw)
    for process in job.processes_running("stallwatch_agent.sidecar"):
        process.kill()


SCENARIOS = [
    uneven("fewer_batches_then_metric", args=("metric", "-1"), frameworks=HOROVOD_FIRST),
    uneven("fewer_batches_then_barrier", args=("barrier", "-2"), line="gradients"),
    uneven(
        "fewer_batches_then_exit", args=("exit", "-1"), line="gradients", frameworks=TORCH_FIRST
    ),
    uneven("short_rank_rolls_into_next_epoch", args=("nothing", "-1")),
    uneven("one_rank_has_more_batches", args=("barrier", "1"), sizes=THREE_OR_MORE),
    mismatch("collective_on_one_rank", args=("extra",), line="extra", certainty="proven"),
    mismatch("collective_on_one_rank_at_the_end", args=("at_the_end",), line="results"),
    mismatch("majority_skips_a_collective", args=("majority",), blamed=the_others),
    mismatch("checkpoint_by_own_clock", args=("own_clock",), line="checkpoint"),
    mismatch("other_order", args=("order",)),
    mismatch("other_name", args=("name",), frameworks=("horovod",), mentions=("name differs",)),
    mismatch("other_root", args=("root",), line="root", mentions=("root differs",)),
    mismatch("other_shape", args=("shape",), frameworks=HOROVOD_FIRST, mentions=("shape differs",)),
    mismatch("other_group", args=("group",), mentions=("group differs",), sizes=(4, 5, 6, 8)),
    Scenario(
        "all_receive_before_they_send",
        "messages.py",
        kind="collective_mismatch",
        frameworks=WITH_MESSAGES,
        blamed=everyone,
        certainty="proven",
        line="receive",
        mentions=("cycle 0 -> ",),
    ),
    failing("raises", args=("raise",), line="raise", mentions=("ValueError: the label",)),
    failing("raises_and_lingers", args=("linger",), line="raise", frameworks=HOROVOD_FIRST),
    failing("is_killed", args=("SIGKILL",), certainty=None),  # Exits may overtake each other.
    failing("crashes", args=("SIGSEGV",), frameworks=TORCH_FIRST),
    failing("exits_early_with_0", args=("exit",), line="exit", mentions=("status 0",)),
    failing("is_stopped", args=("SIGSTOP",), kind="rank_stopped", certainty="likely"),
    Scenario("waits_for_a_lock", "absent.py", ("lock",), "blocked", line="lock"),
    Scenario("all_wait_for_a_lock", "absent.py", ("all_lock",), "blocked", blamed=everyone),
    Scenario(
        "one_rank_works_while_the_rest_wait",
        "absent.py",
        ("work",),
        "slow_phase",
        severity="notice",
        variables={"PAUSE": "8"},
    ),
    healthy("one_collective_from_other_lines", args=("other_lines",)),
    healthy("groups_at_other_rates", args=("groups",), sizes=(4, 5, 6, 8)),
    healthy("pipeline_with_a_slow_stage", args=("pipeline",), frameworks=WITH_MESSAGES),
    healthy("every_step_outlasts_stall_after", args=("long_steps",), sizes=(2, 1, 3, 4)),
    healthy("ctrl_c", args=("steady",), act=press_ctrl_c, status=None, variables={"PAUSE": "300"}),
    healthy("cancelled", args=("steady",), act=cancel, status=None, variables={"PAUSE": "300"}),
    healthy("suspended_and_resumed", args=("steady",), act=suspend),
    healthy("sidecar_is_killed", args=("steady",), act=kill_sidecar),
    mpi_healthy("large_message_is_unpickled", args=("unpickling",)),
    mpi_healthy("root_gathers_after_its_peer_has_finished", args=("gather",)),
    mpi_healthy("listener_threads_wait_in_recv", args=("listeners",)),
    mpi_healthy("threads_send_late", args=("late_thread",)),
    mpi_healthy("requests_in_opposite_orders", args=("opposite_orders",)),
    mpi_healthy("one_rank_computes_before_it_waits", args=("overlap",)),
    mpi_healthy("task_farm", args=("task_farm",)),
    mpi_healthy("others_finalize_first", args=("leaves_first",)),
]
