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


def _gradients(ledger, case):
    """By layer: how often its gradient was submitted, whether that is pending, and from where."""
    return {
        name.split(".")[1]: (each.submitted, each.pending, _origin(ledger, each.call))
        for each in ledger.tensors
        for name in each.names
        if name.startswith(f"{case}.")
    }


def _origin(ledger, call):
    functions = {ledger.lines[line].function for line in ledger.paths[ledger.calls[call].path]}
    return "backward" if "hook" in functions else "step" if "synchronize" in functions else None


def test_the_optimizers_gradients_are_exact_in_a_wait_and_never_ahead(tmp_path):
    done, open_, earlier = (5, False, "backward"), (5, True, "backward"), (4, False, "backward")
    # For each case: what rank 0 waits for while rank 1 is held, and what it has submitted.
    cases = {
        "held": ("held.first.weight", {"last": done, "middle": done, "first": open_}),
        "nested": ("statistics", {"last": open_, "middle": open_, "first": earlier}),
        "skipped": (
            "skipped.last.weight",
            {"last": open_, "middle": (5, True, "step"), "first": open_},
        ),
        "grouped": ("grouped.first.weight_1of3", {"first": open_}),
        "adasum": ("adasum.last.weight", {"last": open_, "middle": open_, "first": open_}),
    }
    with ProbedJob(tmp_path, horovod_ranks("horovod_torch_gradients.py")) as job:
        for case, (name, gradients) in cases.items():

            def seen(case=case):
                ledger = job.ledger(0)
                return ledger and (job.waits(0), _gradients(ledger, case))

            expected = {Seen("allreduce", name=name)}, gradients
            job.until(lambda expected=expected: seen() == expected, lambda: f"not {seen()}")
            job.until(lambda case=case: _gradients(job.ledger(1), case)["first"] == earlier, case)
            job.open_gate(case)
        job.finish()
        job.assert_level()
        assert all(group.exact for rank in (0, 1) for group in job.ledger(rank).groups)
