from tests.frameworks.probed import ProbedJob, Seen, horovod_ranks

WAITS = {
    "unnamed": Seen("allreduce", name="noname.1"),
    "named": Seen("allreduce", name="loss"),
    "grouped": Seen("allreduce", name="pair_1of2"),
    "handles": Seen("allreduce", name="first"),
    "allgather": Seen("allgather", name="rows"),
    "broadcast": Seen("broadcast", peer=1, name="choice.sz"),
    "alltoall": Seen("alltoall", name="tokens"),
    "reducescatter": Seen("reducescatter", name="shards"),
    "barrier": Seen("barrier", name="barrier"),
    "gradients": Seen("allreduce", name="0.weight"),
    "accumulated": Seen("allreduce", name="0.weight"),
    "add_process_set": Seen("add_process_set", name="add_process_set"),
    "join": Seen("join", "join", name="join"),
    "after_a_process_set": Seen("remove_process_set", name="remove_process_set"),
    "refused": Seen("allreduce", name="uneven"),
}


def test_every_operation_is_seen_with_its_name_and_line(tmp_path):
    with ProbedJob(tmp_path, horovod_ranks("horovod_torch_waits.py")) as job:
        job.expect_waits(WAITS)
        job.finish()
        job.assert_level()
        assert [job.steps(rank) for rank in (0, 1)] == [2, 2]
        assert [[group.label for group in job.ledger(rank).groups] for rank in (0, 1)] == [
            ["world", "process set 1"],
            ["world"],
        ]
        refused = [
            (call.shape, call.dtype)
            for rank in (0, 1)
            for call in job.ledger(rank).calls
            if call.site.function == "refused"
        ]
        assert refused == [("2", "float32"), ("3", "float32")]
