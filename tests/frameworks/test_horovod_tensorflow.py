from collections import Counter

from tests.frameworks.probed import ProbedJob, Seen, horovod_ranks

TAPE = "DistributedGradientTape_Allreduce/cond/HorovodAllreduce_gradient_tape_sequential_only"
KERAS = "PartitionedCall/DistributedSGD_Allreduce/cond/HorovodAllreduce_grads_0"
WAITS = {
    "eager": Seen("allreduce", name="HorovodAllreduce"),
    "eager_grouped": Seen("allreduce", name="HorovodGroupedAllreduce"),
    "eager_broadcast": Seen("broadcast", peer=1, name="HorovodBroadcast"),
    "eager_after_a_process_set": Seen("allgather", name="HorovodAllgather"),
    "function": Seen("allreduce", name="total"),
    "nested_function": Seen("allgather", name="PartitionedCall/used"),
    "condition": Seen("allgather", name="cond/maybe", soft=True),
    "gradient_tape": Seen("allreduce", name=f"{TAPE}_MatMul_MatMul_0"),
    "keras_fit": Seen("allreduce", name=KERAS),
    "keras_accumulates": Seen("allreduce", name=f"cond/{KERAS}", soft=True),
    "keras_loops": Seen("allreduce", name=f"while/{KERAS}", soft=True),
    "join": Seen("join", "join", name="join"),
}


def test_eager_operations_and_those_in_graphs_are_seen(tmp_path):
    with ProbedJob(tmp_path, horovod_ranks("horovod_tensorflow_waits.py")) as job:
        job.expect_waits(WAITS)
        job.finish()
        job.assert_level()
        submitted = Counter()  # The call that traces a function has a path of its own.
        for call in job.ledger(0).calls:
            if call.computes and call.op != "broadcast":
                submitted[call.site.function] += call.submitted
        # Neither the result that nothing uses, nor the step that found no batch, is counted.
        assert submitted["nested_function"] == 1
        assert submitted["keras_fit"] == 5 * 2
        # The first step of each new optimizer is taken for a part of the step before it.
        assert job.steps(0) == 3 + (5 - 1) + (4 - 1) + (2 - 1)
