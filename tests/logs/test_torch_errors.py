import re

import pytest

from tests.logs.samples import (
    GLOO_CLOSED,
    RANK_2_AT_FAULT,
    blamed,
    dump_signal,
    explained,
    traceback,
    verdict,
    watchdog,
)

TORCHRUN_ENDS = "E0301 api.py:869] failed (exitcode: 1) local_rank: 0 (pid: 7) of binary: python\n"


def root_cause(rank, status):
    return (
        "Root Cause (first observed failure):\n[0]:\n  time      : 2024-03-01_10:00:09\n"
        f"  host      : node-b\n  rank      : {rank} (local_rank: {rank})\n"
        f"  exitcode  : {status} (pid: 7)\n"
    )


def test_gloo_blames_the_rank_that_waits_elsewhere_not_torchruns_root_cause():
    finding = verdict(RANK_2_AT_FAULT["gloo"] + TORCHRUN_ENDS + root_cause(1, 1))
    assert (finding.kind, finding.ranks) == ("uneven_batches", (2,))
    assert finding.evidence[0].where == "/home/me/train.py:25"
    assert "blames rank 1 only because" in finding.summary


def test_the_rank_that_enqueued_less_is_blamed_and_silent_ones_are_not():
    finding = verdict(RANK_2_AT_FAULT["nccl"], world_size=8)
    assert (finding.kind, finding.ranks, finding.stalled_s) == ("blocked", (2,), 600)
    assert finding.evidence[0].what == "last enqueued 89, last completed 89"


def test_the_wording_of_torch_2_3():
    log = "".join(
        f"[E ProcessGroupNCCL.cpp:1537] [PG 0 Rank {rank}] Timeout at NCCL work: 8, last enqueued "
        "NCCL work: 9, last completed NCCL work: 7.\n"
        for rank in (0, 2, 3)
    )
    assert blamed(log) == ("blocked", (1,))


def test_the_wording_of_torch_1():
    log = "".join(
        f"[E ProcessGroupNCCL.cpp:587] [Rank {rank}] Watchdog caught collective operation timeout: "
        "WorkNCCL(OpType=BROADCAST, Timeout(ms)=1800000) ran for 1800412 milliseconds\n"
        for rank in (1, 2, 3)
    )
    assert blamed(log) == ("blocked", (0,))


def test_a_collective_of_another_size_is_a_mismatch_unless_sizes_may_differ():
    log = watchdog(0) + watchdog(1, size=1) + watchdog(2)
    assert blamed(log) == ("collective_mismatch", (1,))
    assert blamed(log.replace("ALLREDUCE", "ALLTOALL_BASE")) == ("transport_stall", ())


def test_nobody_is_blamed_when_all_entered_the_same_collective():
    log = watchdog(0) + watchdog(1) + dump_signal(2, 90, 89)
    assert blamed(log, world_size=3) == ("transport_stall", ())
    assert "If the job has more ranks" in verdict(log).summary
    assert blamed(log, world_size=4) == ("blocked", (3,))


def test_nccls_start_up_lines_give_the_number_of_ranks():
    start = "n1:7:7 [0] NCCL INFO comm 0x1 rank 0 nranks 3 cudaDev 0 busId 1 - Init COMPLETE\n"
    assert blamed(start + watchdog(0) + watchdog(1)) == ("blocked", (2,))


def test_one_nodes_log_does_not_blame_the_other_nodes():
    assert verdict("".join(watchdog(rank) for rank in range(8, 16))).ranks == ()


def test_ranks_are_global_though_the_message_counts_within_a_group():
    log = "".join(watchdog(rank, group=3, local=rank % 2) for rank in (0, 1, 3))
    assert verdict(log).ranks == (2,)
    assert any("belongs to the process group" in limit for limit in explained(log).limits)


def test_a_monitored_barrier_names_ranks_only_where_its_numbers_are_the_jobs():
    error = "RuntimeError: [Rank 0]: Ranks 1, 3 failed to pass monitoredBarrier in 5000 ms"
    assert verdict(traceback(0, 7, "monitored_barrier", error)).ranks == (1, 3)
    assert verdict(traceback(4, 7, "monitored_barrier", error)).ranks == ()


def test_the_untagged_echo_of_a_timeout_is_not_given_to_the_rank_before_it():
    echo = watchdog(0).splitlines()[0].partition("632] ")[2]
    log = watchdog(0) + watchdog(1) + dump_signal(2, 89, 89) + f"  what():  {echo}\n"
    assert verdict(log).ranks == (2,)


def test_a_rank_that_raised_is_blamed_and_its_message_is_not_repeated():
    log = traceback(0, 18, "backward", GLOO_CLOSED) + traceback(1, 9, "f", "KeyError: 'hunter2'")
    finding = verdict(log)
    assert (finding.kind, finding.ranks) == ("rank_failed", (1,))
    assert "KeyError" in finding.summary
    assert "hunter2" not in repr(finding)


def test_a_killed_rank_is_blamed():
    log = traceback(0, 18, "backward", GLOO_CLOSED) + TORCHRUN_ENDS + root_cause(2, -9)
    assert blamed(log) == ("rank_failed", (2,))


def test_errors_that_held_nobody_up_are_no_stall():
    log = traceback(0, 9, "f", "ConnectionResetError: [Errno 104] Connection reset by peer")
    assert not explained(log).history


def test_attempts_are_judged_apart():
    first = watchdog(0) + watchdog(2) + TORCHRUN_ENDS
    second = watchdog(1, 500) + watchdog(2, 500)
    assert [moment.finding.ranks for moment in explained(first + second).history] == [(1,), (0,)]


def test_tracebacks_without_ranks_blame_nobody():
    finding = verdict(re.sub(r"\[rank\d\]: ", "", RANK_2_AT_FAULT["gloo"]))
    assert finding.ranks == ()
    assert {line.where[-2:] for line in finding.evidence} == {"18", "25"}


def test_slurm_labels_stand_for_ranks_where_nothing_else_does():
    log = re.sub(r"\[rank(\d)\]: ", r"\1: ", RANK_2_AT_FAULT["gloo"])
    assert blamed(log) == ("uneven_batches", (2,))


def test_a_start_up_timeout():
    log = "DistStoreError: Timed out after 601 seconds waiting for clients. 3/4 clients joined.\n"
    assert blamed(log) == ("startup_stall", ())
    assert "3 of 4" in verdict(log).summary


@pytest.mark.parametrize(
    "error",
    [
        "timed out after 60000ms while trying to connect to (head, 29500).",
        "failed to connect to any network address of (head, 29500).",
    ],
)
def test_a_store_that_cannot_be_reached(error):
    found = verdict(f"torch.distributed.DistNetworkError: The client socket has {error}\n")
    assert found.kind == "startup_stall"
    assert "nothing answered at head:29500" in found.summary


def test_one_address_of_the_store_may_fail():
    warning = "The client socket has failed to connect to [head]:29500 (errno: 97 - Unsupported)."
    assert verdict(f"[W socket.cpp:697] [c10d] {warning}\n") is None


def test_a_start_up_that_only_waits_is_no_timeout():
    counts = "key: store_based_barrier_key:1 (world_size=4, worker_count=2, timeout=0:30:00)\n"
    assert verdict(f"Waiting in store based barrier ... for rank: 0, {counts}") is None
    assert "2 of 4" in verdict(f"Timed out initializing ... on rank: 0, for {counts}").summary


def test_sizes_that_differ_count_for_more_than_a_rank_that_an_excerpt_lacks():
    finding = verdict(RANK_2_AT_FAULT["sizes"])
    assert (finding.kind, finding.ranks) == ("collective_mismatch", (2,))
    assert "no call paths are recorded" in finding.summary


def test_silence_blames_only_a_few_and_says_that_it_is_weak():
    assert "weak evidence" in verdict(watchdog(0) + watchdog(2)).summary
    assert verdict(watchdog(1)).ranks == ()
    assert verdict(watchdog(1), world_size=2).ranks == (0,)
    assert verdict("".join(map(watchdog, (0, 2, 3, 5, 7)))).ranks == ()
    assert verdict(watchdog(0) + watchdog(2) + "... [repeated 2x across cluster]\n").ranks == ()


def test_a_line_that_is_cut_short_agrees_with_whole_ones():
    log = watchdog(0) + watchdog(2) + watchdog(1).partition("96, NumelOut")[0]
    assert blamed(log, world_size=3) == ("transport_stall", ())


def test_sizes_of_different_groups_are_not_compared():
    log = "".join(watchdog(r, size=8 + r // 2, group=1 + r // 2, local=r % 2) for r in range(3))
    assert blamed(log, world_size=4) == ("blocked", (3,))


def test_a_rank_that_passed_a_broadcast_is_no_mismatch_while_another_is_missing():
    log = watchdog(0, 91) + watchdog(1, 90, "BROADCAST") + watchdog(3, 90, "BROADCAST")
    assert blamed(log) == ("blocked", (2,))


def test_a_gathers_sizes_give_the_number_of_ranks():
    log = "".join(watchdog(rank, operation="_ALLGATHER_BASE") for rank in range(3))
    assert blamed(log.replace("Out=4096", "Out=16384")) == ("blocked", (3,))


REACHED = "Rank 2 successfully reached monitoredBarrier, but received errors while waiting\n"


@pytest.mark.parametrize(
    ("log", "rank"),
    [
        (REACHED, 0),
        (REACHED + "[Rank 0]: Ranks 1 failed to pass monitoredBarrier in 5000 ms\n", 1),
        ("[3] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via ...\n", 0),
        (watchdog(0) + "\t [5] finished collective #89, but didn't join collective #90\n", 5),
    ],
)
def test_a_rank_that_the_log_names_may_still_be_working(log, rank):
    assert blamed(log) == ("blocked", (rank,))
    assert "still working" in verdict(log).summary


def fingerprint(rank, shape):
    return (
        f"Rank {rank} is running collective: CollectiveFingerPrint(SequenceNumber=9, "
        f"OpType=ALLREDUCE, TensorShape=[{shape}], TensorDtypes=Float, TensorDeviceTypes=...)"
    )


@pytest.mark.parametrize(("line", "is_the_cause"), [(18, True), (25, False)])
def test_a_shape_is_the_cause_only_where_the_paths_agree(line, is_the_cause):
    def error(*sides):
        return "RuntimeError: Detected mismatch between collectives on ranks. " + ", but ".join(
            fingerprint(rank, "3, 2" if rank == 1 else "4, 2") for rank in sides
        )

    log = traceback(0, 18, "all_reduce", error(0, 1)) + traceback(2, 18, "all_reduce", error(2, 1))
    finding = verdict(log + traceback(1, line, "all_reduce", error(1, 0)))
    assert (finding.kind, finding.ranks) == ("collective_mismatch", (1,))
    assert ("same shape" in finding.advice) == is_the_cause


def test_the_stack_that_the_watchdog_prints_gives_the_line():
    stack = "#0 all_reduce from /env/site-packages/torch/c10d.py:9\n#1 main from /me/t.py:{}\n"
    lines = (watchdog(r, size=1 + (r == 1)) + stack.format(30 + (r == 1)) for r in range(3))
    finding = verdict("".join(lines))
    assert (finding.ranks, finding.evidence[0].where) == ((1,), "/me/t.py:31")
    assert "parted in main" in finding.summary


def test_a_collective_above_the_backward_pass_is_not_after_the_loop():
    log = traceback(0, 18, "backward") + traceback(1, 12, "barrier") + traceback(2, 18, "backward")
    assert blamed(log) == ("collective_mismatch", (1,))


def test_an_interrupt_shows_who_was_outside_the_collective():
    log = "".join(traceback(rank, 18, "barrier", "KeyboardInterrupt") for rank in (0, 2))
    log += '[rank1]:   File "/home/me/train.py", line 4, in main\n[rank1]: KeyboardInterrupt\n'
    assert blamed(log) == ("blocked", (1,))


def test_an_exception_counts_without_its_traceback():
    log = "[rank1]: torch.OutOfMemoryError: CUDA out of memory.\n" + watchdog(0)
    assert blamed(log) == ("rank_failed", (1,))


@pytest.mark.parametrize("limit", [600, 600_000])
def test_a_limit_that_is_printed_in_seconds_is_not_taken_for_milliseconds(limit):
    log = (
        "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(OpType=ALLGATHER, "
        f"Timeout(ms)={limit}) ran for 600321 milliseconds before timing out.\n"
    )
    assert verdict(log).stalled_s == 600
